// DOM and formatting utilities. Strings are appended only as text nodes, so a record cannot inject markup.

// A function attribute is an event listener. A false attribute and a falsy child are omitted.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const html = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const getElement = (id) => document.getElementById(id);

export const formatOutput = ({ outcome, horizon }) => (horizon ? `${outcome} within ${horizon}` : outcome);

// Rounding must never display a small risk as 0%, or a large one as 100%.
export function formatPercent(risk) {
  if (risk < 0.001) return "<0.1%";
  return risk > 0.999 ? ">99.9%" : `${(100 * risk).toFixed(1)}%`;
}
