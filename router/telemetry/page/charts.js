// Draws the last hour as a bar for each minute, with the present minute on the right. Each chart
// names the time of its peak, and gives the figures of the minute that the user has picked.

import { $, count, counted, duration, percent, showList, sum, write } from "./elements.js";

const MINUTES = 60;
const LEAST_HEIGHT = 0.04; // so that one failure still shows beside a thousand

let history;
// When the picked minute began, so that it stays picked as the bars move. Null follows the present.
let pickedSince = null;

export function showHistory(latest) {
  history = latest;
  const { requests, failed, given_up: givenUp, cached_share: shares } = history;
  const { mean_wait_seconds: means, longest_wait_seconds: longest } = history;
  const lost = failed.map((number, at) => number + givenUp[at]);
  const losses = (failures, departures) => `${count(failures)} failed, ${count(departures)} given up`;
  const known = shares.filter((share) => share !== null);
  const most = `at most ${count(Math.max(...requests))} a minute`;

  draw($("#past-requests"), {
    whole: requests,
    summary: `${count(sum(requests))} in all, ${most}${timeOfPeak(requests, ", at")}`,
    describe: (at) => counted(requests[at], "request"),
  });
  draw($("#past-waits"), {
    whole: longest,
    part: means,
    summary: `longest ${duration(Math.max(...longest))}${timeOfPeak(longest, ", at")} · solid is the mean`,
    describe: (at) =>
      `longest ${duration(longest[at])}${means[at] === null ? "" : `, mean ${duration(means[at])}`}`,
  });
  draw($("#past-failures"), {
    whole: lost,
    part: failed,
    summary: losses(sum(failed), sum(givenUp)) + timeOfPeak(lost, ", most at"),
    describe: (at) => losses(failed[at], givenUp[at]),
  });
  draw($("#past-cached"), {
    whole: shares,
    top: 1,
    summary: known.length
      ? `from ${percent(Math.min(...known))} to ${percent(Math.max(...known))}`
      : "no prompts reported",
    describe: (at) => (shares[at] === null ? "no prompts" : `${percent(shares[at])} not computed`),
  });
  showPicker();
}

// `part` is drawn solid, over a paler `whole`.
function draw(chart, { whole, part = whole, top = Math.max(...whole), summary, describe }) {
  const height = (value, of) => `${value ? 100 * Math.max(LEAST_HEIGHT, value / of) : 0}%`;
  write($("p", chart), summary);
  write($("small", chart), `${clockTime(picked())}: ${describe(picked())}`);
  $(".bars", chart).setAttribute("aria-label", summary);
  showList($(".bars", chart), $("#minute"), [...whole.keys()], (minute, at) => {
    minute.title = `${age(at)}: ${describe(at)}`;
    minute.classList.toggle("picked", at === picked());
    minute.style.gridColumn = MINUTES - (present() - at);
    $("i", minute).style.height = height(whole[at], top);
    $("u", minute).style.height = height(part[at], top);
  });
}

function showPicker() {
  const slider = $("#picked");
  const figures = [...document.querySelectorAll(".charts small")].map((each) => each.textContent);
  $("#picker").hidden = !present();
  slider.max = present();
  slider.value = picked();
  slider.setAttribute("aria-valuetext", [age(picked()), ...figures].join(". "));
  write($("#picker span"), `${clockTime(picked())} · ${age(picked())}`);
}

// A minute is known by its place in the history's lists.
const present = () => history.requests.length - 1;
const began = (at) => history.latest_since - (present() - at) * history.step_seconds;
const bounded = (at) => Math.max(0, Math.min(present(), at));
const age = (at) => (at < present() ? `${counted(present() - at, "minute")} ago` : "This minute");

function clockTime(at) {
  const time = new Date(1000 * began(at)).toLocaleTimeString([], { timeStyle: "short" });
  return time.replace(" ", "\u00a0"); // so that no line breaks before "PM"
}

function timeOfPeak(values, lead) {
  const peak = Math.max(...values);
  return peak ? `${lead} ${clockTime(values.lastIndexOf(peak))}` : "";
}

function picked() {
  if (pickedSince === null) return present();
  return bounded(Math.round((pickedSince - began(0)) / history.step_seconds));
}

function pick(at) {
  pickedSince = at < present() ? began(bounded(at)) : null;
  showHistory(history);
}

$("#picked").addEventListener("input", (event) => pick(event.target.valueAsNumber));

// A bar is narrower than a finger, so a drag along the chart picks too.
for (const bars of document.querySelectorAll(".bars")) {
  const pickAtPointer = (event) => {
    const { right, width } = bars.getBoundingClientRect();
    if (event.buttons) pick(present() - Math.floor((MINUTES * (right - event.clientX)) / width));
  };
  bars.addEventListener("pointerdown", pickAtPointer);
  bars.addEventListener("pointermove", pickAtPointer);
}
