"""A script that finds the texts on a page that are hard to read."""

# Each visible text whose contrast with all that lies behind it is under WCAG's 4.5 to 1.
FAINT_TEXTS = """
const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
const luminance = (colours) => {
  for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
const isFaint = (e) => {
  const ratio = luminance(behind(e)) / luminance([...behind(e), getComputedStyle(e).color]);
  return Math.max(ratio, 1 / ratio) < 4.5;
};
return ["idle", "good", "warn", "bad"].flatMap((tone) => {
  for (const each of document.querySelectorAll("[data-tone]")) each.dataset.tone = tone;
  return [...document.querySelectorAll("body *")]
    .filter((e) => e.checkVisibility() && hasText(e) && isFaint(e))
    .map((e) => `${tone}: ${e.textContent}`);
});
"""
