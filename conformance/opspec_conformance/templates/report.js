// Text from plugins enters the page only as text nodes.
const PAGE = 100;
const FAILURES = ["failed", "crashed", "timeout"];
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const form = byId("filters");

const results = data.rows.map(([subject, dtype, id, status, share, detail, replay, causes = []]) => {
  const [op, name, kernel, device] = data.subjects[subject];
  const backend = device === "cpu" ? name : `${name} (${device})`;
  const isFailure = FAILURES.includes(status);
  return { op, backend, kernel, dtype, id, status, share, detail, replay, causes, isFailure };
});
const failuresFirst = [...results.filter((r) => r.isFailure), ...results.filter((r) => !r.isFailure)];
const distinct = (rows, key) => [...new Set(rows.map((row) => row[key]))];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function chosen() {
  const { text, ...wanted } = Object.fromEntries(new FormData(form));
  const keys = Object.keys(wanted).filter((key) => wanted[key]);
  return (row) => keys.every((key) => row[key] === wanted[key]) && row.id.includes(text.trim());
}

function matrixCell(rows, isFirst) {
  const className = isFirst ? "first" : "";
  if (!rows) return element("td", { className });
  const count = (test) => rows.filter(test).length;
  const ran = count((row) => row.status !== "declined");
  const failed = count((row) => row.isFailure);
  const known = count((row) => row.status === "expected");
  const unjudged = count((row) => row.status === "unjudged");
  const [style, label] = failed ? ["failed", `${failed}/${ran} fail`]
    : known ? ["expected", `${known}/${ran} known`]
    : unjudged ? ["unjudged", `${unjudged}/${ran} unjudged`]
    : ran ? ["passed", `${ran}`] : ["declined", "declined"];
  const onclick = () => {
    for (const key of ["op", "backend", "dtype"]) form.elements[key].value = rows[0][key];
    draw();
  };
  return element("td", { className: `${className} ${style}` }, element("button", { onclick }, label));
}

function drawMatrix(rows) {
  const key = (op, backend, dtype) => `${op}\n${backend}\n${dtype}`;
  const cells = Map.groupBy(rows, (row) => key(row.op, row.backend, row.dtype));
  const [backends, dtypes] = [distinct(rows, "backend"), distinct(rows, "dtype")];
  const across = (make) => backends.flatMap((backend) => dtypes.map((dtype, n) => make(backend, dtype, !n)));
  const short = (dtype) => dtype.replace("float", "f");
  byId("matrix").replaceChildren(
    element("tr", {}, element("td"), ...backends.map((backend) =>
      element("th", { colSpan: dtypes.length, className: "first" }, backend))),
    element("tr", {}, element("td"), ...across((_, dtype, isFirst) =>
      element("th", { scope: "col", className: isFirst ? "quiet first" : "quiet" }, short(dtype)))),
    ...distinct(rows, "op").sort().map((op) => element("tr", {}, element("th", { scope: "row" }, op),
      ...across((backend, dtype, isFirst) => matrixCell(cells.get(key(op, backend, dtype)), isFirst)))),
  );
}

function heatMap({ output, shape, cells }) {
  const [height, width] = [cells.length, cells[0].length];
  const zoom = Math.min(14, Math.floor(768 / width), Math.floor(224 / height));
  const canvas = element("canvas", { width: width * zoom, height: height * zoom });
  const context = canvas.getContext("2d");
  cells.forEach((row, y) => row.forEach((share, x) => {
    const depth = Math.min(Math.log10(share) / 6, 1);
    context.fillStyle = share <= 1 ? `hsl(210 60% ${97 - 27 * share}%)` : `hsl(${35 - 35 * depth} 90% ${60 - 28 * depth}%)`;
    context.fillRect(x * zoom, y * zoom, zoom - 1, zoom - 1);
  }));
  const caption = `Error over tolerance in ${output}, of shape (${shape.join(", ")}), with the last axis across. `
    + "White to blue is 0 to 1, and passes; orange to dark red is 1 to a million or more.";
  return element("figure", {}, canvas, element("figcaption", {}, caption));
}

const articles = new Map();

function article(index) {
  if (!articles.has(index)) {
    const cause = data.causes[index];
    articles.set(index, element("article", {},
      element("h3", { className: "failed" }, cause.title),
      ...cause.diagnosis.map((line) => element("p", {}, line)),
      element("p", {}, "Smallest: ", element("code", {}, cause.smallest)),
      element("pre", {}, cause.evidence),
      cause.heat ? heatMap(cause.heat) : "",
      element("code", { className: "replay" }, cause.replay),
      ...(cause.worst ? [
        element("p", {}, "Worst: ", element("code", {}, cause.worst[0])),
        element("pre", {}, cause.worst[1])] : [])));
  }
  return articles.get(index);
}

function drawCauses(rows) {
  const shown = [...new Set(rows.flatMap((row) => row.causes))].sort((a, b) => a - b);
  byId("causes").replaceChildren(shown.length ? element("h2", {}, "Failures") : "", ...shown.map(article));
}

function resultRow(row) {
  const detail = !row.replay ? row.detail : element("details", {},
    element("summary", {}, row.detail.split("\n")[0]),
    element("pre", {}, row.detail),
    element("code", { className: "replay" }, row.replay));
  return element("tr", {},
    element("td", { className: row.status }, row.status),
    element("td", {}, `${row.backend}/${row.kernel}`),
    element("td", {}, element("code", {}, row.id)),
    element("td", {}, row.share === null ? "" : row.share >= 1e9 ? "∞" : `${row.share}`),
    element("td", {}, detail));
}

function drawResults(rows, count) {
  const titles = ["Status", "Kernel", "Case", "Error over tolerance", ""];
  byId("results").replaceChildren(
    element("tr", {}, ...titles.map((title) => element("th", {}, title))),
    ...rows.slice(0, count).map(resultRow));
  byId("count").textContent = `${Math.min(count, rows.length)} of ${rows.length}`;
  byId("more").hidden = count >= rows.length;
  byId("more").onclick = () => drawResults(rows, count + 5 * PAGE);
}

function draw() {
  const isChosen = chosen();
  const rows = failuresFirst.filter(isChosen);
  drawMatrix(results.filter(isChosen));
  drawCauses(rows);
  drawResults(rows, PAGE);
}

for (const select of form.querySelectorAll("select")) {
  const options = distinct(results, select.name).sort().map((value) => new Option(value, value));
  select.append(new Option("all", ""), ...options);
}
form.oninput = draw;
form.onreset = () => setTimeout(draw);
form.onsubmit = (event) => event.preventDefault();
draw();
