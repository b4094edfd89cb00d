// Keeps asking the router for its status, and asks the user for a key if the router wants one.

import { $, write } from "./elements.js";
import { show, showVerdict } from "./show.js";

const INTERVAL_MS = 1000;
const FRESH_MS = 3000;
const PATIENCE_MS = 5000;
const STORED_KEY = "limpet-key";
const LONGEST_KEY = 8190; // the router reads no longer header
const HEADER_TOO_LONG = [400, 431]; // a proxy's limit may be lower

let key = withStorage((storage) => storage.getItem(STORED_KEY));
let lastAnswer = null;
let staleTimer;

async function poll() {
  if (document.hidden) {
    document.addEventListener("visibilitychange", poll, { once: true });
    return;
  }
  if (key?.length > LONGEST_KEY) return askForKey("That key is too long.");
  try {
    const reply = await fetch("status.json", {
      headers: key ? { "x-api-key": key } : {}, // Authorization may belong to a proxy
      redirect: "error",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if (reply.status === 401) return askForKey(key ? "The router refused that key." : "");
    if (key && HEADER_TOO_LONG.includes(reply.status)) return askForKey("That key is too long.");
    if (reply.ok) accept(await reply.json());
    else raiseAlarm(` (HTTP ${reply.status})`);
  } catch {
    raiseAlarm("");
  }
  setTimeout(poll, INTERVAL_MS);
}

function accept(status) {
  // Only a key that has worked is kept, so that a reload always gets rid of a bad one.
  if (key && !lastAnswer) withStorage((storage) => storage.setItem(STORED_KEY, key));
  show(status);
  lastAnswer = new Date();
  $("#alarm").hidden = true;
  $("main").classList.remove("stale");
  clearTimeout(staleTimer);
  staleTimer = setTimeout(markStale, FRESH_MS);
}

function markStale() {
  if (!lastAnswer || !$("#alarm").hidden) return;
  $("main").classList.add("stale");
  showVerdict("Stale", "idle", [`${figuresAge()} Waiting for new ones.`]);
}

function raiseAlarm(cause) {
  const age = lastAnswer ? ` ${figuresAge()}` : "";
  write($("#alarm"), `The router is not answering${cause}.${age} Still trying.`);
  $("#alarm").hidden = false;
  $("main").classList.add("stale");
  showVerdict("No answer", "bad");
}

function figuresAge() {
  return `These figures are from ${lastAnswer.toLocaleString()}.`;
}

function askForKey(complaint) {
  withStorage((storage) => storage.removeItem(STORED_KEY));
  key = lastAnswer = null;
  $("main").hidden = $("#alarm").hidden = true;
  write($("#refused"), complaint);
  $("#refused").hidden = !complaint;
  $("#login").hidden = false;
  $("#key").focus();
  showVerdict("Locked", "idle");
}

// A browser that blocks site storage throws on any use of it. The key then lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  $("#key").value = "";
  $("#login").hidden = true;
  poll();
});

// A hidden tab asks nothing, and its timers may stand still, so its figures can be of any age.
document.addEventListener("visibilitychange", markStale);

poll();
