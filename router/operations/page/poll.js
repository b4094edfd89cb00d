// Keeps asking the router for its status, and asks the user for a key if the router wants one.

import { $, show, showVerdict, write } from "./show.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 5000;
const KEY = "limpet-key";

let lastAnswer = null;

async function poll() {
  if (document.hidden) {
    document.addEventListener("visibilitychange", poll, { once: true });
    return;
  }
  try {
    const key = sessionStorage.getItem(KEY);
    const reply = await fetch("status.json", {
      headers: key ? { "x-api-key": key } : {}, // Authorization may belong to a proxy
      redirect: "error",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if (reply.status === 401) {
      askForKey(Boolean(key));
      return;
    }
    if (reply.ok) {
      show(await reply.json());
      lastAnswer = new Date();
      $("#alarm").hidden = true;
    } else {
      raiseAlarm(` (HTTP ${reply.status})`);
    }
  } catch {
    raiseAlarm("");
  }
  setTimeout(poll, INTERVAL_MS);
}

function raiseAlarm(cause) {
  const age = lastAnswer ? ` These figures are from ${lastAnswer.toLocaleString()}.` : "";
  write($("#alarm"), `The router is not answering${cause}.${age} Still trying.`);
  $("#alarm").hidden = false;
  showVerdict("No answer", "bad");
}

function askForKey(wasRefused) {
  sessionStorage.removeItem(KEY);
  lastAnswer = null;
  $("main").hidden = $("#alarm").hidden = true;
  $("#refused").hidden = !wasRefused;
  $("#login").hidden = false;
  $("#key").focus();
  showVerdict("Locked", "idle");
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("#key").value.trim());
  $("#key").value = "";
  $("#login").hidden = true;
  poll();
});

poll();
