// SVG line plots. A `make...Ticks` function maps an axis range to [value, label] pairs. Times are in days.

import { html, svg } from "./elements.js";

const MARGIN = { left: 44, right: 14, top: 8, bottom: 22 };
const DAYS_PER_YEAR = 365.25;
const MS_PER_DAY = 86_400_000;

// Returns the multiples of 1, 2 or 5 times a power of ten that lie between `low` and `high`.
function computeTickValues(low, high, maxIntervals) {
  const minStep = (high - low) / maxIntervals;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((candidate) => candidate >= minStep);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

const formatNumber = (value) => String(Number(value.toPrecision(6)));

export const makeNumberTicks = (low, high) =>
  computeTickValues(low, high, 4).map((value) => [value, formatNumber(value)]);

export const makePercentTicks = (low, high) =>
  computeTickValues(low, high, 6).map((value) => [value, `${formatNumber(100 * value)}%`]);

export function makeDurationTicks(low, high) {
  const span = high - low;
  const [unitDays, unit] = span >= 2 * DAYS_PER_YEAR ? [DAYS_PER_YEAR, "y"] : span >= 3 ? [1, "d"] : [1 / 24, "h"];
  const values = computeTickValues(low / unitDays, high / unitDays, 6);
  return values.map((value) => [value * unitDays, formatNumber(value) + unit]);
}

function makeDateTicks(low, high) {
  const toIsoString = (day) => new Date(day * MS_PER_DAY).toISOString();
  const span = high - low;
  if (span >= 2.5 * DAYS_PER_YEAR) {
    const years = computeTickValues(1970 + low / DAYS_PER_YEAR, 1970 + high / DAYS_PER_YEAR, 5);
    return years.filter(Number.isInteger).map((year) => [Date.UTC(year) / MS_PER_DAY, String(year)]);
  }
  if (span >= 90) {
    const months = computeTickValues((12 * low) / DAYS_PER_YEAR, (12 * high) / DAYS_PER_YEAR, 5);
    const monthStarts = months.filter(Number.isInteger).map((month) => Date.UTC(1970, month) / MS_PER_DAY);
    return monthStarts.map((day) => [day, toIsoString(day).slice(0, 7)]);
  }
  const days = computeTickValues(low, high, 3);
  if (span < 4) return days.map((day) => [day, toIsoString(day).slice(5, 16).replace("T", " ")]);
  return days.map((day) => [day, toIsoString(day).slice(0, 10)]);
}

function makeVisitTicks(low, high) {
  const indices = computeTickValues(low, high, 5).filter(Number.isInteger);
  return indices.map((index) => [index, `#${index + 1}`]);
}

// The tick function of each time axis.
export const TIME_TICKS = { dates: makeDateTicks, offsets: makeDurationTicks, order: makeVisitTicks };

// Returns the range of the non-null `values`, padded by `paddingFraction` of its width. A lower bound of 0 is kept.
function computeAxisRange(values, paddingFraction) {
  const numbers = values.filter((value) => value != null);
  const low = numbers.reduce((a, b) => Math.min(a, b));
  const high = numbers.reduce((a, b) => Math.max(a, b));
  const padding = high > low ? (high - low) * paddingFraction : 1;
  return [low === 0 && high > 0 ? 0 : low - padding, high + padding];
}

// `points` are [x, y, tooltip]. `yBand` is a shaded [low, high] range, and `xMarker` the position of a dashed line.
// The axes extend to include `xMin` and `yMin`.
export function renderPlot({ title, points, makeXTicks, makeYTicks, width, height, yBand, xMarker, xMin, yMin }) {
  const [left, right] = computeAxisRange([...points.map(([x]) => x), xMarker, xMin], 0.03);
  const [bottom, top] = computeAxisRange([...points.map(([, y]) => y), yMin, ...(yBand ?? [])], 0.08);
  const scaleX = (x) => MARGIN.left + ((x - left) / (right - left)) * (width - MARGIN.left - MARGIN.right);
  const scaleY = (y) => MARGIN.top + ((top - y) / (top - bottom)) * (height - MARGIN.top - MARGIN.bottom);

  const renderBand = ([low, high]) => {
    const size = { width: scaleX(right) - scaleX(left), height: scaleY(low) - scaleY(high) };
    return svg("rect", { class: "band", x: scaleX(left), y: scaleY(high), ...size });
  };
  const renderYTick = ([y, label]) => [
    svg("line", { class: "grid", x1: scaleX(left), x2: scaleX(right), y1: scaleY(y), y2: scaleY(y) }),
    svg("text", { x: scaleX(left) - 6, y: scaleY(y) + 4, "text-anchor": "end" }, label),
  ];
  const renderXTick = ([x, label]) => svg("text", { x: scaleX(x), y: height - 5, "text-anchor": "middle" }, label);
  const renderMarker = (x) =>
    svg("line", { class: "marker", x1: scaleX(x), x2: scaleX(x), y1: scaleY(top), y2: scaleY(bottom) });
  const renderPoint = ([x, y, tooltip]) =>
    svg("circle", { cx: scaleX(x), cy: scaleY(y), r: 3 }, svg("title", {}, tooltip ?? formatNumber(y)));

  const image = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    yBand && renderBand(yBand),
    makeYTicks(bottom, top).flatMap(renderYTick),
    makeXTicks(left, right).map(renderXTick),
    xMarker != null && renderMarker(xMarker),
    svg("polyline", { points: points.map(([x, y]) => `${scaleX(x)},${scaleY(y)}`).join(" ") }),
    points.map(renderPoint),
  );
  return html("figure", {}, html("figcaption", {}, title), image);
}
