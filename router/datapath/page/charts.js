// Draws the last hour as a bar for each minute, with the present minute on the right.

import { $, count, counted, duration, percent, showList, sum, write } from "./elements.js";

const MINUTES = 60;
const LEAST_HEIGHT = 0.04; // so that one failure still shows beside a thousand

export function showHistory(history) {
  const { requests, failed, given_up: givenUp, cached_share: shares } = history;
  const { mean_wait_seconds: means, longest_wait_seconds: longest } = history;
  const lost = failed.map((number, at) => number + givenUp[at]);
  const losses = (failures, departures) => `${count(failures)} failed, ${count(departures)} given up`;
  const known = shares.filter((share) => share !== null);

  draw($("#past-requests"), {
    whole: requests,
    summary: `${count(sum(requests))} in all, at most ${count(Math.max(...requests))} a minute`,
    describe: (at) => counted(requests[at], "request"),
  });
  draw($("#past-waits"), {
    whole: longest,
    part: means,
    summary: `longest ${duration(Math.max(...longest))} · solid is the mean`,
    describe: (at) =>
      `longest ${duration(longest[at])}${means[at] === null ? "" : `, mean ${duration(means[at])}`}`,
  });
  draw($("#past-failures"), {
    whole: lost,
    part: failed,
    summary: losses(sum(failed), sum(givenUp)),
    describe: (at) => losses(failed[at], givenUp[at]),
  });
  draw($("#past-cached"), {
    whole: shares,
    top: 1,
    summary: known.length
      ? `from ${percent(Math.min(...known))} to ${percent(Math.max(...known))}`
      : "no prompts reported",
    describe: (at) => percent(shares[at]),
  });
}

// `part` is drawn solid, over a paler `whole`.
function draw(chart, { whole, part = whole, top = Math.max(...whole), summary, describe }) {
  const height = (value, of) => `${value ? 100 * Math.max(LEAST_HEIGHT, value / of) : 0}%`;
  write($("p", chart), summary);
  $(".bars", chart).setAttribute("aria-label", summary);
  showList($(".bars", chart), $("#minute"), [...whole.keys()], (minute, at) => {
    const ago = whole.length - 1 - at;
    minute.title = `${ago ? `${counted(ago, "minute")} ago` : "This minute"}: ${describe(at)}`;
    minute.style.gridColumn = MINUTES - ago;
    $("i", minute).style.height = height(whole[at], top);
    $("u", minute).style.height = height(part[at], top);
  });
}
