// Draws each .chart from its data-figures, in the colours of the style sheet.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const faint = (name, alpha) => colour(name) + alpha;
const charts = () => document.querySelectorAll(".chart");

const DAY_MS = 86400000;
const TIME_LABELS = [
  { dtickrange: [null, 59999], value: "%H:%M:%S" },
  { dtickrange: [60000, DAY_MS - 1], value: "%H:%M\n%a %-d" },
  { dtickrange: [DAY_MS, 27 * DAY_MS], value: "%-d %b" },
  { dtickrange: [27 * DAY_MS, null], value: "%b\n%Y" },
];

function frame() {
  const axis = { automargin: true, ticklabelstandoff: 6, gridcolor: colour("line"), zerolinecolor: colour("line") };
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 10, r: 6, t: 10, b: 10 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    // On a touch screen, dragging must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...axis, type: "date", showgrid: false, tickangle: 0, tickformatstops: TIME_LABELS,
      spikecolor: colour("quiet"), spikethickness: -1,
    },
    yaxis: { ...axis, rangemode: "tozero", fixedrange: true, nticks: 6, hoverformat: ",.1~f", tickformat: ",~g" },
  };
}

function line(name, x, y, style, more = {}) {
  // A value between two gaps has no line, so it gets a dot.
  const size = y.map((value, n) => (value !== null && (y[n - 1] ?? y[n + 1] ?? null) === null ? 5 : 0));
  const dots = size.some(Boolean) ? { mode: "lines+markers", marker: { size, line: { width: 0 } } } : {};
  return { name, x, y, mode: "lines", line: style, ...dots, ...more };
}

// One closed shape for each stretch without a gap, since Plotly would fill across gaps.
function area(name, times, low, high, fillcolor, more = {}) {
  const x = [];
  const y = [];
  let run = [];
  for (let n = 0; n <= times.length; n++) {
    if ((high[n] ?? null) !== null) {
      run.push(n);
    } else if (run.length) {
      const back = [...run].reverse();
      x.push(...[...run, ...back].map((at) => times[at]), null);
      y.push(...run.map((at) => high[at]), ...back.map((at) => low[at] ?? 0), null);
      run = [];
    }
  }
  return { name, x, y, mode: "lines", line: { width: 0 }, fill: "toself", fillcolor, hoverinfo: "skip", ...more };
}

function load(figures) {
  const { time, ahead } = figures;
  const next = (name) => ahead.map((point) => point[name]);
  const unlisted = { showlegend: false };
  const band = { legendgroup: "band" };
  const traces = [
    area("", time, [], figures.capacity, faint("green", "14"), { ...unlisted, legendgroup: "capacity" }),
    area("95% band", time, figures.low95, figures.high95, faint("blue", "40"), band),
    area("", next("time"), next("low95"), next("high95"), faint("blue", "40"), { ...unlisted, ...band }),
    line("Cores on", time, figures.capacity, { color: colour("green"), width: 1.8, shape: "hvh" }, {
      legendgroup: "capacity",
      legendrank: 2,
      customdata: figures.hosts_on,
      hovertemplate: "%{y} in %{customdata:.1~f} hosts",
    }),
    line("Forecast", time, figures.forecast, { color: "transparent" }, {
      ...unlisted,
      ...band,
      mode: "lines",
      customdata: time.map((_, n) => [figures.low95[n], figures.high95[n]]),
      hovertemplate: "%{y} (%{customdata[0]:,.1~f} to %{customdata[1]:,.1~f})",
    }),
    line("Demand", time, figures.demand, { color: colour("blue"), width: 1.6 }, { legendrank: 1 }),
    line("Forecast", next("time"), next("forecast"), { color: colour("blue"), width: 1.6, dash: "dot" }),
  ];
  const short = figures.unserved.map((cores) => cores || null);
  if (short.some(Boolean)) {
    const marker = { color: colour("red"), size: 5 };
    traces.push({ name: "Unserved", x: time, y: short, mode: "markers", marker, yhoverformat: ",.3~f" });
  }
  const layout = frame();
  Object.assign(layout.xaxis, { range: figures.range, hoverformat: "%a %-d %b, %H:%M" });
  layout.shapes = figures.reserved.map(([x0, x1], n) => ({
    name: "Reserved", showlegend: n === 0, legendgroup: "reserved", type: "rect", layer: "below",
    x0, x1, yref: "paper", y0: 0, y1: 1, fillcolor: faint("amber", "24"), line: { width: 0 },
  }));
  return { traces, layout };
}

function energy({ time, used, saved, unit, estimate }) {
  const bars = (name, y, color) => ({ name, x: time, y, type: "bar", marker: { color, line: { width: 0 } } });
  const layout = { ...frame(), barmode: "relative", bargap: 0.3, barcornerradius: 3 };
  const format = { hour: "%a %H:%M", day: "%a %-d %b", month: "%b %Y" }[unit];
  Object.assign(layout.xaxis, { hoverformat: format, fixedrange: true });
  // With only a few bars, Plotly would put ticks between them and make each as wide as the chart allows.
  if (time.length < 4) {
    Object.assign(layout.xaxis, { tickvals: time, tickformat: format, tickformatstops: [] });
    layout.bargap = 0.7;
  }
  layout.yaxis.hoverformat = ",.2~f";
  const traces = [bars("Used", used, colour("blue")), bars(estimate ? "Would have saved" : "Saved", saved, colour("green"))];
  return { traces, layout };
}

export function drawCharts() {
  for (const chart of charts()) {
    const { traces, layout } = { load, energy }[chart.dataset.kind](JSON.parse(chart.dataset.figures));
    Plotly.newPlot(chart, traces, layout, { displayModeBar: false, responsive: true, doubleClick: "reset" });
    chart.on("plotly_relayout", (change) => chart.classList.toggle("zoomed", "xaxis.range[0]" in change));
  }
}

export function forgetCharts() {
  for (const chart of charts()) Plotly.purge(chart);
}
