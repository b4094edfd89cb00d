// Fills in elements, and words numbers. All text goes through `write`, so none can become markup.

export const $ = (selector, root = document) => root.querySelector(selector);

export function write(element, text) {
  if (element.textContent !== text) element.textContent = text; // or a selection would be lost
}

// Reuses the elements that are there, so that an update moves neither the scroll nor a selection.
export function showList(parent, template, items, fill) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) {
    parent.append(template.content.firstElementChild.cloneNode(true));
  }
  items.forEach((item, at) => fill(parent.children[at], item));
}

export function showGauge(gauge, text, fraction) {
  write($("b", gauge), text);
  $("i", gauge).style.width = `${100 * Math.min(1, fraction || 0)}%`;
}

export function showBadge(badge, text, tone) {
  write(badge, text);
  badge.dataset.tone = tone;
}

export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (rate) => (rate === null ? "–" : `${(100 * rate).toFixed(1)}%`);

export function duration(seconds) {
  if (seconds >= 7200) return `${Math.floor(seconds / 3600)} h`;
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min`;
  return `${seconds.toFixed(seconds >= 10 ? 0 : seconds >= 1 ? 1 : 2)} s`;
}
