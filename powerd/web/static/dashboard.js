// Keeps the page fresh. The server words and escapes everything; this only swaps in its latest page.

import { drawCharts, forgetCharts } from "./charts.js";

const PATIENCE_MS = 20000;
const seconds = Number(document.querySelector("[data-refresh]").dataset.refresh);

function show(page) {
  const lists = [...document.querySelectorAll(".scroll")].map((list) => [list.id, list.scrollTop]);
  forgetCharts();
  document.querySelector("main").replaceWith(page.querySelector("main"));
  for (const [id, top] of lists) document.getElementById(id)?.scrollTo(0, top);
  drawCharts();
}

function isInUse() {
  return !getSelection().isCollapsed || document.querySelector("main .zoomed, main :focus-visible") !== null;
}

async function refresh() {
  const lost = document.getElementById("lost");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    lost.hidden = true;
    const [health, held] = [page.getElementById("health"), isInUse()];
    health.classList.toggle("held", held);
    document.getElementById("health").replaceWith(health);
    if (!held) show(page);
  } catch {
    lost.hidden = false;
  }
}

async function keepFresh() {
  if (document.hidden) await new Promise((go) => document.addEventListener("visibilitychange", go, { once: true }));
  await refresh();
  setTimeout(keepFresh, 1000 * seconds);
}

drawCharts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
if (seconds) setTimeout(keepFresh, 1000 * seconds);
