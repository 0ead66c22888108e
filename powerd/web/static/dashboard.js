// Swaps in the server's latest page, on a timer and when a tab is chosen, so that the chart library loads only once.
// The server words and escapes everything.

import { drawCharts, forgetCharts } from "./charts.js";

const PATIENCE_MS = 20000;
const seconds = Number(document.querySelector("[data-refresh]").dataset.refresh);
const main = document.querySelector("main");
const lost = document.getElementById("lost");
let latest;
let timer;

function show(page, keepPlace) {
  const lists = keepPlace ? [...main.querySelectorAll(".scroll")].map((list) => [list.id, list.scrollTop]) : [];
  const focused = main.querySelector("a:focus")?.textContent;
  forgetCharts();
  main.replaceChildren(...page.querySelector("main").children);
  for (const [id, top] of lists) document.getElementById(id)?.scrollTo(0, top);
  [...main.querySelectorAll("a[href^='?']")].find((link) => link.textContent === focused)?.focus({ preventScroll: true });
  drawCharts();
}

function isInUse() {
  return !getSelection().isCollapsed || main.querySelector(".zoomed, :focus-visible:not(.tabs a)") !== null;
}

async function load({ asked = false, keepPlace = true } = {}) {
  clearTimeout(timer);
  const request = (latest = fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) }));
  main.ariaBusy = asked || null;
  const text = await request.then((response) => (response.ok ? response.text() : null)).catch(() => null);
  if (request !== latest) return;
  main.ariaBusy = null;
  lost.hidden = text !== null;
  refreshLater();
  if (text === null) return;
  const page = new DOMParser().parseFromString(text, "text/html");
  const held = !asked && isInUse();
  document.getElementById("health").replaceWith(page.getElementById("health"));
  document.getElementById("health").classList.toggle("held", held);
  if (!held) show(page, keepPlace);
}

function refreshLater() {
  if (seconds) timer = setTimeout(() => document.hidden || load(), 1000 * seconds);
}

main.addEventListener("click", (click) => {
  const link = click.target.closest("a[href^='?']");
  if (!link || click.ctrlKey || click.metaKey || click.shiftKey || click.altKey) return;
  click.preventDefault();
  history.pushState(null, "", link.href);
  load({ asked: true, keepPlace: link.matches(".more") });
});
addEventListener("popstate", () => load({ asked: true, keepPlace: false }));
document.addEventListener("visibilitychange", () => seconds && !document.hidden && load());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts();
refreshLater();
