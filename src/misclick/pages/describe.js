// Describes one element: role, name, icon and text. The value of a field and editable text are never read.

const CONTROL_ROLES = new Set(
  (
    "button checkbox combobox link menuitem menuitemcheckbox menuitemradio option radio searchbox slider " +
    "spinbutton switch tab textbox treeitem"
  ).split(" "),
);
const TAG_ROLES = { button: "button", select: "combobox", summary: "button", textarea: "textbox" };
const INPUT_ROLES = {
  button: "button",
  checkbox: "checkbox",
  color: "button",
  file: "button",
  image: "button",
  number: "spinbutton",
  radio: "radio",
  range: "slider",
  reset: "button",
  search: "searchbox",
  submit: "button",
};
const FIELD_TAGS = new Set(["input", "select", "textarea"]);
const TEXTLESS_TAGS = new Set(["script", "style", "noscript", "template", "textarea", "select", "canvas", "iframe"]);
const POINTER_EVENTS = ["click", "dblclick", "mousedown", "mouseup", "pointerdown"];
const ICON_CLASS = /(?:^|\s)(?:fa|bi|mdi|ion|ti|ri|pi|lucide|octicon|codicon|glyphicon|(?:\w+-)?icon)[-_]([\w-]+)/g;
const ICON_MODIFIER = /^(fw|xs|sm|lg|xl|\d+x|solid|regular|light|brands|spin|pulse|left|right|only|button|wrapper)$/;
const NON_LABEL_SELECTOR = "input, select, textarea, button, a[href], h1, h2, h3";
const MAX_TEXT_LENGTH = 200;
const { ELEMENT_NODE, TEXT_NODE } = Node;

// \p{Co} is the private use area, where icon fonts keep their glyphs.
const normalizeText = (text, maxLength = MAX_TEXT_LENGTH) =>
  text
    ? text
        .replace(/[\p{Co}\s\u200b]+/gu, " ")
        .trim()
        .slice(0, maxLength)
        .toWellFormed()
    : "";

// A scan is synchronous, so the page cannot change during it. Nothing is cached from one scan to the next: a
// style rule, a pseudo-class or an event handler can change a result without any DOM mutation.
const scanCaches = [];
let isScanning = false;

// Returns `read` with a cache by its one argument, which is used only inside `runScan`.
function cacheDuringScan(read) {
  const cache = new Map();
  scanCaches.push(cache);
  return (key) => {
    if (!isScanning) return read(key);
    let value = cache.get(key);
    if (value === undefined) cache.set(key, (value = read(key)));
    return value;
  };
}

function runScan(scan) {
  isScanning = true;
  try {
    return scan();
  } finally {
    isScanning = false;
    for (const cache of scanCaches) cache.clear();
  }
}

const getParent = cacheDuringScan((node) => node.assignedSlot ?? node.parentElement ?? node.parentNode?.host ?? null);

// Children in the flat tree, through open shadow roots and slots: elements, and the data of text nodes with each
// run of whitespace as one space.
const getChildren = cacheDuringScan((element) => {
  const children = [];
  const addNode = (node) => {
    const type = node.nodeType;
    if (type === ELEMENT_NODE) children.push(node);
    else if (type === TEXT_NODE) children.push(node.data.replace(/\s+/g, " "));
  };
  const assignedNodes = element.localName === "slot" ? element.assignedNodes() : [];
  if (assignedNodes.length) assignedNodes.forEach(addNode);
  // Following sibling pointers is several times faster than iterating a NodeList.
  else for (let node = (element.shadowRoot ?? element).firstChild; node; node = node.nextSibling) addNode(node);
  return children;
});

const isText = (child) => typeof child === "string";
const isNonBlankText = (child) => isText(child) && child !== "" && child !== " ";

function findAncestor(element, predicate) {
  while (element && !predicate(element)) element = getParent(element);
  return element;
}

const isEditable = cacheDuringScan(
  (element) => element.isContentEditable === true || element.getAttribute("role") === "textbox",
);

const isDisplayed = cacheDuringScan(
  (element) =>
    element.checkVisibility({ visibilityProperty: true }) ||
    element.localName === "title" ||
    getComputedStyle(element).display === "contents",
);
const isHidden = (element) => !isDisplayed(element);
const isUnreadable = (element) => TEXTLESS_TAGS.has(element.localName) || isEditable(element);

// Whether the subtree has any text, displayed or not. This reads no style, so it is cheaper than `readText`.
const containsText = cacheDuringScan(
  (element) =>
    element.localName === "img" ||
    (!isUnreadable(element) &&
      getChildren(element).some((child) => (isText(child) ? isNonBlankText(child) : containsText(child)))),
);

// Highlighting and mnemonics put an inline element inside a word.
const isInsideWord = cacheDuringScan(
  (element) =>
    /^(b|em|mark|strong|u|span)$/.test(element.localName) &&
    (element.previousSibling ?? element.nextSibling)?.nodeType === TEXT_NODE &&
    getComputedStyle(element).display === "inline",
);

// Text of `element` without the subtrees for which `isExcluded` is true.
function readText(element, isExcluded = isHidden, maxLength = MAX_TEXT_LENGTH) {
  let text = "";
  const visit = (parent) => {
    if (isUnreadable(parent)) return;
    if (parent.localName === "img") text += ` ${parent.alt} `;
    for (const child of getChildren(parent)) {
      if (text.length > maxLength) return;
      if (isText(child)) text += child;
      // An element without text can only separate two words.
      else if (!containsText(child) && (!text || text.endsWith(" "))) text = `${text.trimEnd()} `;
      else if (!isExcluded(child)) {
        const separator = isInsideWord(child) ? "" : " ";
        text += separator;
        visit(child);
        if (separator) text = text.trimEnd() + separator;
      }
    }
  };
  visit(element);
  return normalizeText(text, maxLength);
}

const readDisplayedText = cacheDuringScan(readText);

// The role that the markup declares, or null.
function getDeclaredRole(element) {
  const role = element.getAttribute("role");
  if (CONTROL_ROLES.has(role)) return role;
  const tag = element.localName;
  if (tag === "a") return element.hasAttribute("href") ? "link" : null;
  if (tag === "input") return INPUT_ROLES[element.type] ?? "textbox";
  if (tag === "option") return "option";
  if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
  return Object.hasOwn(TAG_ROLES, tag) ? TAG_ROLES[tag] : null;
}

// Scripts cannot list addEventListener's listeners. These are the handlers that the DOM and frameworks expose.
function hasClickHandler(element) {
  if (element.onclick || element.onmousedown || element.ondblclick) return true;
  return Object.keys(element).some((key) => {
    const value = element[key];
    if (key.startsWith("__reactProps")) return value?.onClick || value?.onMouseDown;
    if (key.startsWith("jQuery")) {
      const events = value?.events ?? window.jQuery?._data?.(element, "events");
      return POINTER_EVENTS.some((type) => events?.[type]?.some((handler) => !handler.selector));
    }
    if (key === "__on") return value?.some?.((listener) => POINTER_EVENTS.includes(listener.type));
    return key === "__onclick";
  });
}

const splitIdentifier = (identifier) =>
  (identifier ?? "")
    .replace(/([a-z])([A-Z])/g, "$1 $2")
    .replace(/[^A-Za-z]+/g, " ")
    .trim()
    .toLowerCase();

const getFileStem = (url) => (/^(data|blob):/.test(url) ? "" : (url.match(/([\w-]+)\.\w+(?:[?#"].*)?$/)?.[1] ?? ""));

const getIconName = cacheDuringScan((element) => {
  const names = new Set();
  const descendants = element.firstElementChild ? element.querySelectorAll("i, span, svg, use, img, [data-icon]") : [];
  for (const node of [element, ...Array.prototype.slice.call(descendants, 0, 6)]) {
    for (const [, name] of node.getAttribute("class")?.matchAll(ICON_CLASS) ?? []) {
      if (!ICON_MODIFIER.test(name)) names.add(name);
    }
    names.add(node.getAttribute("data-icon")?.split(":").pop());
    if (node.localName === "use") names.add(node.href.baseVal.split("#").pop());
    if (node.localName === "img" && !node.alt) names.add(getFileStem(node.src));
  }
  return normalizeText([...names].filter(Boolean).map(splitIdentifier).join(" "));
});

// The text beside a field that has no <label>: after a checkbox or radio button, before any other field.
// A sentence is not a label.
function getAdjacentText(field) {
  const direction = /^(checkbox|radio)$/.test(field.type) ? "nextSibling" : "previousSibling";
  for (let node = field, depth = 0; node && depth < 3; node = node.parentElement, depth++) {
    for (let sibling = node[direction]; sibling; sibling = sibling[direction]) {
      const isElement = sibling.nodeType === ELEMENT_NODE;
      if (isElement && (sibling.matches(NON_LABEL_SELECTOR) || sibling.querySelector(NON_LABEL_SELECTOR))) return "";
      if (isElement ? !isDisplayed(sibling) : sibling.nodeType !== TEXT_NODE) continue;
      const text = isElement ? readText(sibling) : normalizeText(sibling.data);
      if (text) return text.length <= 40 && !/\w \w.*\.$/.test(text) ? text : "";
    }
  }
  return "";
}

// Bootstrap moves `title` to a data attribute when it shows a tooltip.
const getTitle = (element) =>
  element.getAttribute("title") ||
  element.getAttribute("data-original-title") ||
  element.getAttribute("data-bs-original-title");

function getButtonValue(element) {
  if (element.localName !== "input" || !/^(button|image|reset|submit)$/.test(element.type)) return "";
  return element.alt || element.value || (element.type === "button" ? "" : element.type);
}

// Every text that names the control, in the precedence of the accessible name computation.
function getNames(element) {
  const references =
    element
      .getAttribute("aria-labelledby")
      ?.split(/\s+/)
      .map((id) => element.getRootNode().getElementById(id)) ?? [];
  const isField = FIELD_TAGS.has(element.localName) || isEditable(element);
  const names = [
    references
      .filter(Boolean)
      .map((reference) => readText(reference, () => false))
      .join(" "),
    element.getAttribute("aria-label"),
    isField ? [...(element.labels ?? [])].map((label) => readText(label)).join(" ") : "",
    getButtonValue(element),
    readDisplayedText(element),
    getTitle(element) ||
      (element.firstElementChild && element.querySelector(":scope > [title]")?.getAttribute("title")),
    element.getAttribute("placeholder") ?? element.getAttribute("aria-placeholder"),
  ].map((name) => normalizeText(name));
  if (isField && !names.slice(0, 4).some(Boolean)) names.push(getAdjacentText(element));
  if (element.localName === "select") names.push(normalizeText(element.options[0]?.text));
  return [...new Set(names.filter(Boolean))];
}

// Words from the markup, for a control that has neither a name nor an icon.
function getIdentifierWords(element) {
  const identifier = ["name", "data-testid", "id", "class"].map((name) => element.getAttribute(name)).find(Boolean);
  const { backgroundImage, content } = getComputedStyle(element);
  const words = splitIdentifier(`${identifier ?? ""} ${getFileStem(content)} ${getFileStem(backgroundImage)}`);
  return [...new Set(words.split(" "))].join(" ").slice(0, 60);
}

const isDisabled = cacheDuringScan((element) => element.matches(":disabled, [aria-disabled=true]"));
