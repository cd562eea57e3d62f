// Renders the response of POST /chart: diagnostics, risks, reasons, and plots of risks and test results over time.

import { formatOutput, formatPercent, html } from "./elements.js";
import { TIME_TICKS, makeDurationTicks, makeNumberTicks, makePercentTicks, renderPlot } from "./plots.js";

const LARGE_PLOT = { width: 420, height: 170 };
const SMALL_PLOT = { width: 290, height: 120 };

const isScored = (score) => score.risk !== null;
const formatPoints = (value, digits) => `${value < 0 ? "−" : "+"}${Math.abs(100 * value).toFixed(digits)}`;
const renderPanel = (id, title, ...content) =>
  html("section", { id, class: "panel" }, html("h2", {}, title), ...content);

// The default is the latest prediction time even if it is not scored, so that an older risk is not read as current.
export function showPatient(root, view, modelCard, timeIndex = view.prediction_times.length - 1, requestedOutput = 0) {
  const time = view.prediction_times[timeIndex];
  const firstScoredOutput = [time, ...view.prediction_times]
    .map(({ risks }) => risks.findIndex(isScored))
    .find((index) => index >= 0);
  const outputIndex = isScored(time.risks[requestedOutput]) ? requestedOutput : (firstScoredOutput ?? 0);
  const selectedScore = time.risks[outputIndex];
  const updateSelection = (newTimeIndex, newOutputIndex) => {
    const focusedId = document.activeElement.id;
    showPatient(root, view, modelCard, newTimeIndex, newOutputIndex);
    document.getElementById(focusedId)?.focus();
  };
  const riskButtons = time.risks.map((score, index) =>
    renderRiskButton(score, index, index === outputIndex, () => updateSelection(timeIndex, index)),
  );
  const sections = [
    renderHeading(view, timeIndex, (index) => updateSelection(index, outputIndex)),
    renderDiagnostics(view.diagnostics),
    renderNotes(time),
    html("div", { class: "risks" }, riskButtons),
    isScored(selectedScore) && renderReasons(selectedScore, modelCard),
    renderRiskPlots(view, time, outputIndex),
    renderResultPlots(view, time),
  ];
  root.replaceChildren(...sections.filter(Boolean));
}

function renderHeading(view, timeIndex, onSelect) {
  const labels = view.prediction_times.map((time) => time.label);
  const options = labels.map((label, index) => html("option", { selected: index === timeIndex }, label));
  const change = (event) => onSelect(event.target.selectedIndex);
  const menu = html("select", { id: "time", "aria-label": "Prediction time", change }, options);
  const timeElement = html("span", {}, "as known at ", labels.length > 1 ? menu : labels[0]);
  return html("h2", { class: "patient-heading" }, `Patient ${view.patient}`, timeElement);
}

// Diagnostics concern the whole record.
function renderDiagnostics(diagnostics) {
  const items = diagnostics.map(({ severity, message, code }) =>
    html("li", { class: severity }, html("b", {}, `${severity}: `), message, " ", html("small", {}, `[${code}]`)),
  );
  return items.length && html("ul", { id: "diagnostics" }, items);
}

// Notes concern one prediction time.
function renderNotes(time) {
  const scoreNotes = time.risks.filter(isScored).map((score) => score.note);
  const notes = [...new Set([...scoreNotes, ...time.range_warnings])].filter(Boolean);
  return notes.length && html("ul", { id: "notes", class: "warning" }, notes.map((note) => html("li", {}, note)));
}

function renderRiskButton(score, index, isSelected, click) {
  return html(
    "button",
    { id: `risk-${index}`, class: "risk", "aria-pressed": String(isSelected), disabled: !isScored(score), click },
    html("span", {}, formatOutput(score)),
    html("b", {}, isScored(score) ? formatPercent(score.risk) : "No score"),
    html("small", {}, isScored(score) ? `baseline ${formatPercent(score.baseline)}` : score.note),
  );
}

function renderReasons(score, modelCard) {
  const reasons = [...score.reasons, { variable: "all other variables", values: "", contribution: score.others }];
  const maxContribution = Math.max(...reasons.map((reason) => Math.abs(reason.contribution)), 0.001);
  const renderRow = ({ variable, values, contribution }) => {
    const bar = html("div", { class: contribution > 0 ? "raises" : "lowers" });
    bar.style.width = `${(50 * Math.abs(contribution)) / maxContribution}%`;
    const points = formatPoints(contribution, maxContribution < 0.02 ? 2 : 1);
    const cells = [html("td", {}, values), html("td", { class: "bar" }, bar), html("td", {}, points)];
    return html("tr", {}, html("th", { scope: "row" }, renderVariableName(variable)), cells);
  };
  const baseline = formatPercent(score.baseline);
  return renderPanel(
    "reasons",
    `Reasons for the ${formatPercent(score.risk)} risk of ${formatOutput(score)}`,
    html("p", {}, `Percentage points added to the baseline of ${baseline}, the risk of an average training patient.`),
    html("table", {}, reasons.map(renderRow)),
    html("p", { class: "footnote" }, modelCard.caveat),
  );
}

// A variable name starts with its table, which is displayed last and smaller.
function renderVariableName(variable) {
  const [, table, name] = variable.match(/^([\w-]+)[./](.+)$/s) ?? [];
  return table ? [name, " ", html("small", {}, table)] : variable;
}

function renderRiskPlots(view, time, outputIndex) {
  const score = time.risks[outputIndex];
  const options = { ...LARGE_PLOT, makeYTicks: makePercentTicks, yMin: 0 };
  const plots = [];
  const trajectory = view.prediction_times
    .filter(({ risks }) => isScored(risks[outputIndex]))
    .map(({ day, label, risks }) => [day, risks[outputIndex].risk, `${label}: ${formatPercent(risks[outputIndex].risk)}`]);
  if (trajectory.length > 1) {
    const title = `${formatOutput(score)}, at each prediction time`;
    const makeXTicks = TIME_TICKS[view.time_axis];
    plots.push(renderPlot({ ...options, title, points: trajectory, makeXTicks, xMarker: time.day }));
  }
  const incidenceCurve = isScored(score) && time.curves[score.outcome];
  if (incidenceCurve) {
    const title = `${score.outcome}, cumulative incidence after ${time.label}`;
    const points = incidenceCurve.map(([day, risk]) => [day, risk, formatPercent(risk)]);
    plots.push(renderPlot({ ...options, title, points, makeXTicks: makeDurationTicks }));
  }
  return plots.length && renderPanel("risk-plots", "Risk over time", html("div", { class: "plots" }, plots));
}

function renderResultPlots(view, time) {
  const timelines = Object.entries(time.results);
  const xMin = Math.min(...timelines.map(([, timeline]) => timeline.points[0][0]));
  const makeXTicks = TIME_TICKS[view.time_axis];
  const options = { ...SMALL_PLOT, makeXTicks, makeYTicks: makeNumberTicks, xMarker: time.day, xMin };
  const plots = timelines.map(([name, { unit, training_range: yBand, points }]) =>
    renderPlot({ ...options, title: unit ? `${name}, ${unit}` : name, points, yBand }),
  );
  const legend =
    "The band is the range of nearly all training patients, not a clinical reference range. " +
    "The dashed line marks the prediction time.";
  const content = [html("div", { class: "plots small" }, plots), html("p", { class: "footnote" }, legend)];
  return plots.length && renderPanel("results", "Test results used by the model", ...content);
}
