// Puts a status document on the page.

import { showHistory } from "./charts.js";
import {
  $, count, counted, duration, percent, showBadge, showGauge, showList, sum, write,
} from "./elements.js";

const FEW_ENGINES = 12;
const NAMES_SHOWN = 3;
const LOADS_KEPT = 60;
const STATE_TONES = { up: "good", down: "bad", ejected: "bad", leaving: "idle" };
const VERDICT_TONES = {
  serving: "good", starting: "idle", asleep: "idle", failing: "bad", "not ready": "bad",
};
const TONE_ORDER = ["bad", "warn", "idle", "good"];

const byName = new Intl.Collator("en", { numeric: true }).compare;
const loads = [];
let engines = [];

export function show(status) {
  engines = status.engines.map(withCondition);
  engines.sort((a, b) => a.urgency - b.urgency || byName(a.name, b.name));
  const members = engines.filter((engine) => engine.state !== "leaving");
  const up = members.filter((engine) => engine.tone === "good").length;

  const verdict = status.verdict[0].toUpperCase() + status.verdict.slice(1);
  showVerdict(verdict, VERDICT_TONES[status.verdict] ?? "warn", status.causes);
  write($("#scope"), `${status.policy} policy · last ${status.window_seconds / 60} minutes`);
  showPromptTokens(status.prompt_tokens, members);
  showRequests(status.requests);
  showCaches(status.caches);
  showNames(status.by_name, members);
  showUncached(status.uncached);
  showHealth(up, members);
  showLoad(status);
  showConversations(status.conversations);
  showWaiting(status);
  showBatches(status.batches);
  showHistory(status.history);
  showDecisions(status);
  showUsage(status.usage);
  showModels(status.models);
  showAliases(status.aliases, members);
  showEngines();
  $("main").hidden = false;
}

export function showVerdict(text, tone, causes = []) {
  showBadge($("#verdict"), text, tone);
  showList($("#causes"), $("#cause"), causes, write);
  $("#causes").dataset.tone = tone === "good" ? "idle" : tone;
  $("#causes").hidden = !causes.length;
  document.title = `${text} · Limpet`;
}

function withCondition(engine) {
  const condition = engine.drained && engine.state === "up" ? "drained" : engine.state;
  // A drained engine is out on purpose, so it is no fault if it is down as well.
  const tone = engine.drained ? "idle" : STATE_TONES[condition] ?? (engine.missed ? "warn" : "idle");
  return { ...engine, condition, tone, urgency: TONE_ORDER.indexOf(tone) };
}

function showPromptTokens({ total, cached, cached_share: share }, members) {
  const reporting = members.filter((engine) => engine.prompt_tokens).length;
  let note = total ? `${count(cached)} of ${count(total)} came from a cache` : "no prompts reported";
  if (reporting < members.length) {
    note += ` · counted by ${reporting} of ${counted(members.length, "engine")}`;
  }
  showGauge($("#prompt"), percent(share), share);
  write($("#prompt p"), note);
}

function showRequests({ served, failed, refused, abandoned, failed_share: share }) {
  const notes = [`${count(failed)} of ${counted(served + failed, "request")}`];
  if (refused) notes.push(`${count(refused)} more refused (4xx)`);
  if (abandoned) notes.push(`${count(abandoned)} more abandoned`);
  showGauge($("#requests"), percent(share), share);
  $("#requests b").classList.toggle("failing", failed > 0);
  write($("#requests p"), notes.join(" · "));
}

function showCaches(caches) {
  const entries = Object.entries(caches);
  $("#savings").hidden = !entries.length;
  showList($("#caches"), $("#cache"), entries, (item, [name, { hit_rate: rate, meaning }]) => {
    item.dataset.cache = name;
    write($("code", item), name);
    write($("span", item), meaning);
    showGauge(item, percent(rate), rate);
  });
}

function showNames({ files_not_sent: files, bytes_not_sent: bytes, name_misses: misses }, members) {
  $("#by-name").hidden = !members.some((engine) => engine.kind === "vllm");
  const saved = `${counted(files, "file")} not sent (${(bytes / 2 ** 20).toFixed(1)} MiB)`;
  write($("#by-name .heading p"), `${saved} · ${counted(misses, "request")} sent again whole`);
  // Engines that say the same share a line, since a fleet may have hundreds.
  const groups = new Map();
  for (const { name, by_name: { modalities, why_not: whyNot } } of members) {
    const sent = `Sent by name: ${modalities.join(", ") || "nothing"}`;
    const line = whyNot ? `${sent} (${whyNot}).` : `${sent}.`;
    groups.set(line, [...(groups.get(line) ?? []), name]);
  }
  showList($("#by-name .lines"), $("#remedy"), [...groups], (item, [line, names]) => {
    write($("b", item), `${firstFew(names)}.`);
    write($("span", item), line);
  });
}

function showUncached(uncached) {
  $("#uncached").hidden = !uncached.length;
  showList($("#uncached div"), $("#remedy"), uncached, (line, { client, requests, remedy }) => {
    write($("b", line), `${client}: ${counted(requests, "request")}.`);
    write($("span", line), remedy);
  });
}

function showHealth(up, members) {
  const others = new Map();
  for (const { condition, drained, tone } of members) {
    const name = drained ? "drained" : condition;
    if (tone !== "good") others.set(name, (others.get(name) ?? 0) + 1);
  }
  const note = [...others].map(([condition, number]) => `${number} ${condition}`).join(", ");
  showGauge($("#health"), `${up}/${members.length}`, up / members.length);
  write($("#health p"), note || (up ? "none is down or ejected" : "none given"));
}

function showLoad(status) {
  const load = sum(engines.map((engine) => engine.in_flight));
  if (loads.push(load) > LOADS_KEPT) loads.shift();
  const peak = Math.max(1, ...loads);
  const step = (LOADS_KEPT - 1) / Math.max(1, loads.length - 1);
  const points = loads.map((each, at) => `${at * step},${1 - each / peak}`);
  $("#load polyline").setAttribute("points", points.join(" "));
  write($("#load b"), count(load));
  const held = (status.buffered_bytes / 2 ** 20).toFixed(1);
  write($("#load p"), `${count(status.queued_requests)} queued · ${held} MiB held`);
  $("#load p").classList.toggle("pressing", status.queued_requests > 0);
}

function showWaiting({ waiting, queued_requests: queued, paused_since: pausedSince }) {
  const others = queued - sum(waiting.map((row) => row.requests));
  const notes = [];
  if (pausedSince) notes.push(`paused since ${new Date(1000 * pausedSince).toLocaleString()}`);
  if (others) notes.push(`${counted(others, "request")} of other clients`);
  if (!queued) notes.push("nobody waits");
  $("#queue").hidden = !queued && !pausedSince;
  $("#queue table").hidden = !waiting.length;
  write($("#queue p"), notes.join(" · "));
  showList($("#queue tbody"), $("#waiter"), waiting, (row, each) => {
    const figures = [each.priority, count(each.requests), duration(each.oldest_wait_seconds)];
    write($("b", row), each.client);
    row.querySelectorAll("div").forEach((cell, at) => write(cell, figures[at]));
  });
}

function showConversations({ open, waiting, why }) {
  $("#conversations").hidden = !open && !waiting;
  write($("#conversations b"), `${count(open)} open, ${count(waiting)} waiting.`);
  write($("#conversations span"), why);
}

function showBatches(batches) {
  $("#batches").hidden = !batches.length;
  showList($("#batches tbody"), $("#batch"), batches, (row, batch) => {
    const { total, completed, failed, obstacle } = batch;
    const share = total ? (completed + failed) / total : null;
    const tone = obstacle ? "warn" : batch.status === "in_progress" ? "good" : "idle";
    write($(".id", row), batch.id);
    write($(".client", row), batch.client);
    showBadge($(".badge", row), batch.status.replace("_", " "), tone);
    write($(".pressing", row), obstacle ?? "");
    showGauge($(".gauge", row), percent(share), share);
    write($(".completed", row), `${count(completed)} of ${count(total)}`);
    write($(".failed", row), count(failed));
    $(".failed", row).classList.toggle("failing", failed > 0);
  });
}

function showDecisions({ decisions, reasons, requests }) {
  const entries = Object.entries(decisions);
  const total = sum(Object.values(decisions));
  const retried = requests.retried ? `, ${count(requests.retried)} retried` : "";
  write($("#placed"), counted(total, "attempt") + retried);
  showList($("#mix"), $("#share"), entries, (share, [reason, number]) => {
    share.dataset.reason = reason;
    share.style.flexGrow = number;
  });
  showList($("#decisions"), $("#decision"), entries, (item, [reason, number]) => {
    item.dataset.reason = reason;
    write($("code", item), reason);
    write($("span", item), reasons[reason] ?? "");
    write($("small", item), count(number));
    write($("b", item), percent(number / total));
  });
}

function showUsage(usage) {
  $("#usage").hidden = !usage.length;
  showList($("#usage tbody"), $("#account"), usage, (row, used) => {
    const silent = used.replies_without_usage;
    const replies = `${count(silent)} ${silent === 1 ? "reply" : "replies"}`;
    write($("b", row), used.client);
    write($(".quiet", row), used.model);
    write($(".pressing", row), silent ? `${replies} reported no usage` : "");
    const wait = `${(used.wait_seconds / used.requests).toFixed(2)} s`;
    const tokens = [used.prompt_tokens, used.cached_tokens, used.output_tokens].map(count);
    const figures = [count(used.requests), wait, ...tokens];
    row.querySelectorAll("div").forEach((cell, at) => write(cell, figures[at]));
  });
}

function showModels(models) {
  $("#model-loads").hidden = !models.length;
  showList($("#model-loads tbody"), $("#model"), models, (row, model) => {
    const queues = Object.entries(model.waiting).filter(([, number]) => number);
    const waiting = queues.map(([priority, number]) => `${count(number)} ${priority}`);
    write($(".model", row), model.name);
    showBadge($(".badge", row), model.verdict, VERDICT_TONES[model.verdict] ?? "warn");
    write($(".up", row), count(model.engines_up));
    showGauge($(".saturation", row), percent(model.saturation), model.saturation);
    write($(".waiting", row), waiting.join(", ") || "0");
  });
}

function showAliases(aliases, members) {
  const entries = Object.entries(aliases).sort(([a], [b]) => byName(a, b));
  const listed = new Set(members.flatMap((engine) => engine.models));
  $("#aliases").hidden = !entries.length;
  showList($("#aliases tbody"), $("#alias"), entries, (row, [alias, model]) => {
    write($("b", row), alias);
    write($("div", row), model);
    write($("small", row), listed.has(model) ? "" : "no engine lists this model");
  });
}

function showEngines() {
  const wanted = $("#filter").value.trim().toLowerCase();
  const matches = ({ name, condition, models }) =>
    [name, condition, ...models].some((text) => text.toLowerCase().includes(wanted));
  const shown = engines.filter(matches);
  const fullLoad = Math.max(4, ...engines.map((engine) => engine.in_flight));

  $("#filter").hidden = engines.length <= FEW_ENGINES && !wanted;
  $("#fleet").classList.toggle("dense", engines.length > FEW_ENGINES);
  write($("#no-engines"), shown.length ? "" : wanted ? "None match." : "There are none.");
  showList($("#engines"), $("#engine"), shown, (row, engine) => {
    const alsoDrained = engine.drained && engine.condition !== "drained" ? ", drained" : "";
    write($(".name", row), engine.name);
    write($(".models", row), details(engine));
    showBadge($(".badge", row), engine.condition + alsoDrained, engine.tone);
    write($(".trouble", row), engine.outage ?? engine.trouble ?? "");
    const { served, failed, retried, failed_share: failedShare } = engine.requests;
    write($(".served", row), count(served));
    write($(".failed", row), percent(failedShare));
    $(".failed", row).classList.toggle("failing", failed > 0);
    write($(".retried", row), retried ? `${count(retried)} retried` : "");
    const fullness = engine.in_flight / (engine.limit || fullLoad);
    write($(".limit", row), engine.limit ? `of ${count(engine.limit)}` : "");
    showGauge($(".load", row), count(engine.in_flight), fullness);
    const share = engine.prompt_tokens?.cached_share ?? null;
    showGauge($(".prompt", row), percent(share), share);
    write($(".mm b", row), percent(engine.hit_rate.mm));
    write($(".mm small", row), engine.mm_cache ?? "");
  });
}

function firstFew(names) {
  const shown = names.slice(0, NAMES_SHOWN);
  if (names.length > NAMES_SHOWN) shown.push(`${names.length - NAMES_SHOWN} more`);
  return shown.join(", ");
}

function details({ models, weight }) {
  return [firstFew(models), weight === 1 ? "" : `weight ${weight}`].filter(Boolean).join(" · ");
}

$("#filter").addEventListener("input", showEngines);
