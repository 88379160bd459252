// Tests which controls of one frame can be items. Runs with the page scanner's functions in scope.

const CONTROL_SELECTOR =
  "a[href], button, input:not([type=hidden]), select, summary, textarea, " +
  [...CONTROL_ROLES].map((role) => `[role=${role}]`).join();
const MIN_CONTROL_SIZE = 5;
const MAX_LABEL_GAP = 24;
const documentId = crypto.getRandomValues(new Uint32Array(1))[0];
const elementIds = new WeakMap();
const elementsById = new Map();
let controls = new Set();

function getElementId(element) {
  if (!elementIds.has(element)) {
    elementIds.set(element, `${documentId}:${elementsById.size}`);
    elementsById.set(elementIds.get(element), element);
  }
  return elementIds.get(element);
}

function listElements(root = document) {
  return [...root.querySelectorAll("*")].flatMap((element) =>
    element.shadowRoot ? [element, ...listElements(element.shadowRoot)] : [element],
  );
}

function isRendered(element) {
  const [x1, y1, x2, y2] = getBox(element);
  const isVisible = element.checkVisibility({ opacityProperty: true, visibilityProperty: true });
  return isVisible && Math.min(x2 - x1, y2 - y1) >= MIN_CONTROL_SIZE;
}

// The innermost control that receives a click on `element`. A field receives the clicks on its label.
function findReceiver(element) {
  const receiver = findAncestor(element, (node) => controls.has(node) || controls.has(node.control));
  return receiver && !controls.has(receiver) ? receiver.control : receiver;
}

// The center and the midpoint of each edge, which round controls contain too.
function getProbePoints([x1, y1, x2, y2]) {
  const [x, y] = [(x1 + x2) / 2, (y1 + y2) / 2];
  return [
    [x, y],
    [x1 + 2, y],
    [x2 - 2, y],
    [x, y1 + 2],
    [x, y2 - 2],
  ];
}

const isInViewport = (box) => getArea(intersectBoxes(box, [0, 0, innerWidth, innerHeight])) > 0;

function getObstruction(box, isTarget) {
  const [x1, y1, x2, y2] = box;
  if (!isInViewport(box)) return "off screen";
  if (x1 < -0.5 || y1 < -0.5 || x2 > innerWidth + 0.5 || y2 > innerHeight + 0.5) return "cut off";
  return getProbePoints(box).every(([x, y]) => isTarget(getElementAt(x, y))) ? null : "covered";
}

// Extends `box` over an adjacent label, if the center still reaches the field and no other control is included.
function includeLabel(box, label, field) {
  const labelBox = getBox(label);
  const union = box.map((value, index) => (index < 2 ? Math.min : Math.max)(value, labelBox[index]));
  const [x1, y1, x2, y2] = intersectBoxes(box, labelBox);
  const isAdjacent = Math.max(x1 - x2, y1 - y2) <= MAX_LABEL_GAP;
  const hasOtherControl = [...controls].some(
    (other) => other !== field && isRendered(other) && hasExtent(intersectBoxes(getBox(other), union)),
  );
  const isReached = findReceiver(getElementAt(...getProbePoints(union)[0])) === field;
  return isAdjacent && isReached && !hasOtherControl && !getObstruction(union, () => true) ? union : box;
}

function describeControl(element, entry) {
  const label = [...(element.labels ?? [])].find(isRendered);
  // A styled checkbox hides its input, and draws it in the label.
  const isCoveredByLabel = label && label.contains(getElementAt(...getProbePoints(getBox(element))[0]));
  const part = label && (!isRendered(element) || isCoveredByLabel) ? label : element;
  const control = { id: getElementId(element), box: getBox(part), name: "", icon: "", context: "", role: "" };
  if (!isRendered(part)) return { ...control, problem: "hidden" };
  control.problem = getObstruction(control.box, (topmost) => findReceiver(topmost) === element);
  if (control.problem === "off screen") return control;
  const names = entry?.names ?? getNames(element);
  control.name = names.find((name) => /[\p{L}\p{N}]/u.test(name)) ?? "";
  control.icon = entry?.icon ?? getIconName(element);
  control.role = entry?.role ?? getDeclaredRole(element);
  if (entry?.contextElement && isInViewport(getBox(entry.contextElement))) control.context = entry.context;
  if (isDisabled(element)) control.problem = "disabled";
  const lines = [...part.getClientRects()];
  if (lines.some((line) => line.top >= lines[0].bottom - 2)) control.problem = "wrapped";
  if (!control.problem && label && part !== label) control.box = includeLabel(control.box, label, element);
  return control;
}

const isTextField = (element) =>
  element.matches(
    "textarea, input:not([type=button], [type=submit], [type=reset], [type=image], [type=checkbox], " +
      "[type=radio], [type=range], [type=color], [type=hidden])",
  );

return {
  describeControls() {
    const { entries, mergedElements } = runScan(() => scanFrame(true));
    // The scanner omits hidden and covered controls, which are counted, and may be reached by scrolling.
    const isCandidate = (element) =>
      entries.has(element) ? isControl(entries.get(element)) : element.matches(CONTROL_SELECTOR);
    controls = new Set(listElements().filter((element) => !mergedElements.has(element) && isCandidate(element)));
    return [...controls].map((element) => describeControl(element, entries.get(element)));
  },

  // Every text in the viewport with its box. `isField` marks the content of a field or an editor.
  listTexts() {
    const texts = [];
    for (const element of listElements()) {
      const box = getBox(element);
      if (!isDisplayed(element)) continue;
      if (isTextField(element) || isEditable(element)) {
        const text = element.value ?? element.textContent;
        if (text && isInViewport(box)) texts.push({ id: getElementId(element), text, box, isField: true });
      } else if (element.localName === "select" || element.localName === "input") {
        const text = element.selectedOptions?.[0]?.text ?? getButtonValue(element);
        if (isInViewport(box)) texts.push({ id: getElementId(element), text, box, isField: false });
      } else if (hasOwnText(element)) {
        const range = new Range();
        range.selectNodeContents(element.shadowRoot ?? element);
        const textBox = getBox(range);
        // The whole text of a leaf block, so that a value is found across inline elements.
        const isLeaf = ![...element.children].some((child) => getComputedStyle(child).display !== "inline");
        const ownText = getChildren(element).map((child) => (isText(child) ? child : isLeaf ? child.textContent : " "));
        if (isInViewport(textBox)) texts.push({ id: "", text: ownText.join(""), box: textBox, isField: false });
      }
    }
    return texts;
  },

  // Maps the boxes of a child frame into this frame, where another element may cover them.
  mapFromFrame([frame, entries]) {
    const [scaleX, scaleY, left, top] = getFrameTransform(frame);
    return entries.map((entry) => {
      const box = entry.box.map((value, axis) => (axis % 2 ? top + scaleY * value : left + scaleX * value));
      if (!isRendered(frame) || entry.problem === "hidden") return { ...entry, box, problem: "hidden" };
      const obstruction = getObstruction(box, (topmost) => topmost === frame);
      return { ...entry, box, problem: obstruction === "off screen" ? obstruction : (entry.problem ?? obstruction) };
    });
  },

  getReceiverId: (element) => elementIds.get(findReceiver(element)) ?? null,

  // Calls the binding `name` with the id of the control that receives each press of the primary button.
  reportClicks(name) {
    const reportClick = (event) => {
      if (event.isTrusted && event.button === 0)
        window[name](elementIds.get(findReceiver(event.composedPath()[0])) ?? null);
    };
    addEventListener("pointerdown", reportClick, true);
  },

  scrollToControl(id) {
    elementsById.get(id).scrollIntoView({ block: "center", inline: "nearest", behavior: "instant" });
  },
};
