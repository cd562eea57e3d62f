// Entry point: fetches the model card, submits the records, and displays the response.

import { formatOutput, getElement, html } from "./elements.js";
import { showPatient } from "./patient.js";
import { RecordsForm } from "./records.js";

// Incremented on each edit and submission, so that a stale response is never shown beside newer records.
let latestRequestId = 0;

async function fetchJson(path, body) {
  const token = getElement("token").value;
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const content = await response.json();
  if (response.ok) return content;
  throw Object.assign(new Error(content.detail), { status: response.status });
}

function showError(error) {
  getElement("error").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
}

function clearResult() {
  latestRequestId += 1;
  getElement("patient").replaceChildren();
  showError(null);
}

async function scorePatient(form, modelCard) {
  clearResult();
  const requestId = latestRequestId;
  try {
    const view = await fetchJson("chart", await form.buildRequest());
    if (requestId === latestRequestId) showPatient(getElement("patient"), view, modelCard);
  } catch (error) {
    if (requestId === latestRequestId) showError(error);
  }
}

function renderValidation({ design, metrics }) {
  if (!metrics?.length) return [html("p", { class: "warning" }, "This model has not been validated.")];
  const formatMetric = (value, digits = 2) => value?.toFixed(digits) ?? "–";
  const renderRow = (row) => {
    const interval = `${formatMetric(row.auroc_low)}–${formatMetric(row.auroc_high)}`;
    const auroc = [formatMetric(row.auroc), row.auroc_low != null && html("small", {}, interval)];
    const cells = [formatOutput(row), auroc, formatMetric(row.calibration_slope), formatMetric(row.brier, 3)];
    return html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  };
  const headers = ["", "AUROC, 95% CI", "Calibr. slope", "Brier score"].map((text) => html("th", {}, text));
  return [html("p", {}, design), html("table", {}, html("tr", {}, headers), metrics.map(renderRow))];
}

function showModelCard(modelCard) {
  document.title = getElement("title").textContent = modelCard.title ?? "chartcast";
  if (modelCard.clock !== "dates") getElement("as_of").placeholder = "any time";
  const eligibility = modelCard.eligibility.length ? ` Eligibility: ${modelCard.eligibility.join(", ")}.` : "";
  getElement("model").replaceChildren(
    html("h2", {}, "Intended use"),
    html("p", {}, modelCard.intended_use ?? "Not stated by the model's authors."),
    html("p", {}, `A '${modelCard.model}' model, which predicts ${modelCard.when}.${eligibility}`),
    html("h2", {}, "Validation"),
    ...renderValidation(modelCard.validation),
  );
}

async function initializePage() {
  showError(null);
  try {
    const modelCard = await fetchJson("model");
    const onSubmit = () => scorePatient(form, modelCard);
    const form = new RecordsForm(modelCard, { onChange: clearResult, onError: showError, onSubmit });
    showModelCard(modelCard);
    getElement("sign-in").hidden = true;
    getElement("records").hidden = getElement("model").hidden = false;
  } catch (error) {
    getElement("sign-in").hidden = error.status !== 401;
    if (error.status !== 401) showError(error);
    else if (getElement("token").value) showError(new Error("The token is invalid."));
  }
}

getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  initializePage();
});
initializePage();
