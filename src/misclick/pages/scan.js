// Finds the controls and text of one frame. Boxes are [x1, y1, x2, y2] in the frame's CSS pixels.

const OPAQUE_TAGS = new Set(["canvas", "embed", "object", "video"]);
const ROW_SELECTOR = "tr, [role=row]";
const ITEM_SELECTOR = "li, article, fieldset, dialog, [role=listitem], [role=dialog], [role=alertdialog]";
const HEADING_SELECTOR = "h1, h2, h3, h4, h5, h6, legend, caption, [role=heading]";
const MAX_ROW_HEIGHT = 160;
const MAX_CLICKABLE_HEIGHT = 240;
const MAX_ICON_SIZE = 40;
const MAX_LINE_HEIGHT = 72;
// Hit tests dominate the time of a scan. An element gets them where an overlay (an element outside the normal
// flow) overlaps it. Unless the page is dense, a control gets one at its center in any case.
const MAX_CONTROLS_WITH_HIT_TESTS = 600;
const MAX_OVERLAYS = 200;

const getBox = cacheDuringScan((element) => {
  const { left, top, right, bottom } = element.getBoundingClientRect();
  return [left, top, right, bottom];
});

const intersectBoxes = (a, b) => [
  Math.max(a[0], b[0]),
  Math.max(a[1], b[1]),
  Math.min(a[2], b[2]),
  Math.min(a[3], b[3]),
];
const getArea = ([x1, y1, x2, y2]) => Math.max(0, x2 - x1) * Math.max(0, y2 - y1);
const getHeight = (element) => getBox(element)[3] - getBox(element)[1];
const hasExtent = ([x1, y1, x2, y2]) => x2 - x1 >= 2 && y2 - y1 >= 2;
const containsPoint = ([x1, y1, x2, y2], x, y) => x >= x1 - 1 && x <= x2 + 1 && y >= y1 - 1 && y <= y2 + 1;
const containsElement = (ancestor, element) => findAncestor(element, (node) => node === ancestor) !== null;

// The key is a string, since nested elements often have the same center.
const hitTestPoint = cacheDuringScan((key) => {
  const [x, y] = key.split(" ").map(Number);
  let element = document.elementFromPoint(x, y);
  for (let root; (root = element?.shadowRoot);) {
    let inner = root.elementFromPoint(x, y);
    // A point on slotted text gives the host again.
    if (inner === element) inner = root.elementsFromPoint(x, y).find((node) => node.getRootNode() === root);
    if (!inner) break;
    element = inner;
  }
  return element;
});
const getElementAt = (x, y) => hitTestPoint(`${x} ${y}`);

// The part of `box` in which a click reaches `element`, or null if other elements cover it.
function getUncoveredBox(box, element, testsCorners) {
  for (const fraction of testsCorners ? [0.5, 0.2, 0.8] : [0.5]) {
    const [x1, y1, x2, y2] = box;
    const topmost = getElementAt(x1 + fraction * (x2 - x1), y1 + fraction * (y2 - y1));
    if (!topmost || containsElement(element, topmost)) continue;
    if (containsElement(topmost, element)) {
      if (fraction === 0.5) return null;
      continue;
    }
    const cover = getBox(topmost);
    const strips = [
      [x1, y1, cover[0], y2],
      [cover[2], y1, x2, y2],
      [x1, y1, x2, cover[1]],
      [x1, cover[3], x2, y2],
    ];
    box = strips.map((strip) => intersectBoxes(strip, box)).reduce((a, b) => (getArea(b) > getArea(a) ? b : a));
    if (!hasExtent(box)) return null;
    const center = getElementAt((box[0] + box[2]) / 2, (box[1] + box[3]) / 2);
    if (!containsElement(element, center)) return null;
  }
  return box;
}

function isOpaque(element, box) {
  if (OPAQUE_TAGS.has(element.localName)) return true;
  return element.localName === "img" && getArea(box) > 0.5 * innerWidth * innerHeight;
}

function isClickable(element, box, style, parentCursor, isInControl) {
  if (box[3] - box[1] > MAX_CLICKABLE_HEIGHT || getArea(box) > 0.4 * innerWidth * innerHeight) return false;
  if (hasClickHandler(element)) return true;
  if (isInControl) return element.hasAttribute("title") && readDisplayedText(element) === "";
  if (style.cursor === "pointer" && parentCursor !== "pointer") return true;
  // An empty element that draws a small image is an icon, whose handler is often delegated to an ancestor.
  const isSmallLeaf = !element.firstChild && box[2] - box[0] <= MAX_ICON_SIZE && box[3] - box[1] <= MAX_ICON_SIZE;
  if (isSmallLeaf && `${style.content} ${style.backgroundImage}`.includes("url(")) return true;
  return element.getAttribute("tabindex") === "0" && !element.querySelector("a, button, input, li, [role]");
}

const hasOwnText = (element) => getChildren(element).some(isNonBlankText);

// Walks the flat tree. Returns one entry for each control, text element, frame and opaque element, and the
// box of every element in the viewport.
function collectEntries(includesOffscreen) {
  const viewport = includesOffscreen ? [-1e9, -1e9, 1e9, 1e9] : [0, 0, innerWidth, innerHeight];
  const entries = new Map();
  const elementBoxes = new Map();
  const labels = [];
  const overlays = [];
  const visit = (element, clip, parentCursor, isInControl) => {
    const tag = element.localName;
    const fullBox = getBox(element);
    // Descendants can overflow an offscreen element, but those of a table row or a leaf do not.
    const isOffscreen = hasExtent(fullBox) && !hasExtent(intersectBoxes(fullBox, viewport));
    if (isOffscreen && (tag === "tr" || !(element.firstElementChild || element.shadowRoot))) return;
    const style = getComputedStyle(element);
    if (style.display === "none") return;
    const position = style.position;
    const isPositioned = position === "fixed" || position === "absolute";
    const box = intersectBoxes(fullBox, isPositioned ? viewport : clip);
    if (hasExtent(box) && style.visibility === "visible") {
      elementBoxes.set(element, fullBox);
      if (isPositioned || position === "sticky") overlays.push([element, element.matches(":modal") ? viewport : box]);
      let role = getDeclaredRole(element);
      if (tag === "label" && element.control) {
        labels.push([element, box]);
        isInControl = true;
      } else if (tag === "iframe" || tag === "frame") role = "frame";
      else if (!role && isOpaque(element, box)) role = "opaque";
      else if (!role && isClickable(element, box, style, parentCursor, isInControl)) role = "clickable";
      if (role) isInControl = true;
      else if (!isInControl && (hasOwnText(element) || (tag === "li" && box[3] - box[1] < 60))) role = "text";
      if (role) {
        // An inline element that wraps has one box for each line.
        const lines = style.display === "inline" && role !== "text" ? [...element.getClientRects()] : [];
        const boxes = lines.map(({ left, top, right, bottom }) => intersectBoxes([left, top, right, bottom], box));
        const parts = (boxes.length > 1 ? boxes.filter(hasExtent) : [box]).map((part) => [element, part]);
        entries.set(element, { element, role, parts });
      }
    }
    if (
      isEditable(element) ||
      (TEXTLESS_TAGS.has(tag) && !(tag === "select" && (element.multiple || element.size > 1)))
    )
      return;
    if (!element.firstElementChild && !element.shadowRoot && tag !== "slot") return;
    if (isPositioned) clip = viewport;
    const clipsChildren = style.overflowY !== "visible" && style.display !== "contents" && style.display !== "inline";
    if (clipsChildren && !includesOffscreen && tag !== "body" && tag !== "html") clip = intersectBoxes(clip, fullBox);
    const cursor = style.cursor;
    for (const child of getChildren(element)) {
      if (!isText(child)) visit(child, clip, cursor, isInControl);
    }
  };
  if (document.documentElement) visit(document.documentElement, viewport, "auto", false);
  for (const [label, box] of labels) {
    const element = label.control;
    if (!entries.has(element)) entries.set(element, { element, role: getDeclaredRole(element) ?? "text", parts: [] });
    entries.get(element).parts.push([label, box]);
  }
  overlays.sort((a, b) => getArea(b[1]) - getArea(a[1]));
  return { entries, elementBoxes, overlays: overlays.slice(0, MAX_OVERLAYS) };
}

const isControl = ({ role }) => role !== "text" && role !== "frame" && role !== "opaque";

function hasSimilarSibling(element) {
  return [element.previousElementSibling, element.nextElementSibling].some(
    (sibling) => sibling?.localName === element.localName && sibling.classList[0] === element.classList[0],
  );
}

const isButton = cacheDuringScan((element) => element.matches("button, [role=button], [role=tooltip]"));
const findRow = cacheDuringScan(
  (element) => element && (element.matches(ROW_SELECTOR) ? element : findRow(getParent(element))),
);
const isLandmark = cacheDuringScan((element) =>
  element.matches("nav, aside, header, footer, [role=menu], [role=menubar]"),
);
const readContextText = cacheDuringScan((element) => readText(element, (child) => isButton(child) || isHidden(child)));

// The element whose text says what `element` acts on: its row, list item or card, or the heading of its
// section. `instanceCounts` maps an ancestor to the number of controls of the same name that it contains.
function findContextElement(element, instanceCounts, entries, cache) {
  const parent = getParent(element);
  const row = findRow(parent);
  if (row && getHeight(row) <= MAX_ROW_HEIGHT) return row;
  const inspect = (node) => {
    if (!cache.has(node)) {
      const height = node === document.body || node === document.documentElement ? Infinity : getHeight(node);
      const isSmall = height <= MAX_ROW_HEIGHT;
      // A toolbar or navigation bar consists of controls only, and says nothing about any one of them.
      const hasPlainText = () =>
        readText(
          node,
          (child) => (entries.has(child) && isControl(entries.get(child))) || child.control || !isDisplayed(child),
        );
      const isItem =
        isSmall &&
        (node.matches(ITEM_SELECTOR) || ((height <= MAX_LINE_HEIGHT || hasSimilarSibling(node)) && hasPlainText()));
      const text = isSmall ? readContextText(node) : "";
      const heading = node.querySelector(HEADING_SELECTOR);
      cache.set(node, { isSmall, isItem, text, heading: heading && isDisplayed(heading) ? heading : null });
    }
    return cache.get(node);
  };
  let outermost = null;
  if (instanceCounts) {
    for (let node = parent; node && instanceCounts.get(node) === 1; node = getParent(node)) {
      const { isSmall, text, heading } = inspect(node);
      if (isSmall && text && text !== readDisplayedText(element)) outermost = node;
      else if (!isSmall) return outermost ?? heading ?? node;
    }
    if (outermost) return outermost;
  }
  for (let node = parent; node; node = getParent(node)) {
    const { isItem, text, heading } = inspect(node);
    if (isItem && text && text !== readDisplayedText(element)) return node;
    const isBefore = heading?.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (isBefore && !heading.contains(element)) return heading;
    if (isLandmark(node)) break;
  }
  return null;
}

// A wrapper and the control inside it that have the same name, or no name of their own, are one control.
// Removes the inner ones from `entries` and returns them.
function mergeNestedControls(entries) {
  const mergedElements = new Set();
  for (const inner of [...entries.values()].filter(isControl).reverse()) {
    const outer = entries.get(findAncestor(getParent(inner.element), (node) => entries.has(node)));
    if (!outer || !isControl(outer) || FIELD_TAGS.has(inner.element.localName)) continue;
    const fillsOuter = getArea(inner.boxes[0]) >= 0.4 * getArea(outer.boxes[0]);
    if (inner.names.length ? inner.names[0] !== outer.names[0] : !fillsOuter && outer.names.length) continue;
    if (outer.role === "clickable") outer.role = inner.role;
    outer.names = [...new Set([...outer.names, ...inner.names])];
    entries.delete(inner.element);
    mergedElements.add(inner.element);
  }
  return mergedElements;
}

function addContexts(entries) {
  const cache = new Map();
  const getKey = (entry) => (isControl(entry) ? `${entry.role} ${entry.names[0] ?? entry.icon}` : entry);
  for (const group of Map.groupBy(entries.values(), getKey).values()) {
    const instanceCounts = group.length > 1 ? new Map() : null;
    for (const { element } of instanceCounts ? group : []) {
      for (let node = element; node; node = getParent(node))
        instanceCounts.set(node, (instanceCounts.get(node) ?? 0) + 1);
    }
    for (const entry of group) {
      entry.contextElement = findContextElement(entry.element, instanceCounts, entries, cache);
      entry.context = entry.contextElement ? readContextText(entry.contextElement) : "";
    }
  }
}

// Returns the described entries by element, and the box of every element in the viewport.
function scanFrame(includesOffscreen) {
  const { entries, elementBoxes, overlays } = collectEntries(includesOffscreen);
  const viewport = [0, 0, innerWidth, innerHeight];
  const controlCount = [...entries.values()].filter(isControl).length;
  const isDense = controlCount > MAX_CONTROLS_WITH_HIT_TESTS;
  const isOverlapped = (part, box) =>
    overlays.some(
      ([overlay, area]) =>
        area[0] < box[2] - 2 &&
        area[2] > box[0] + 2 &&
        area[1] < box[3] - 2 &&
        area[3] > box[1] + 2 &&
        !containsElement(overlay, part) &&
        !containsElement(part, overlay),
    );
  for (const entry of entries.values()) {
    const { element, role } = entry;
    entry.boxes = entry.parts
      .map(([part, box]) => {
        if (!hasExtent(intersectBoxes(box, viewport)) || role === "opaque" || role === "frame") return box;
        const mayBeCovered = isOverlapped(part, box);
        if (!mayBeCovered && (isDense || !isControl(entry))) return box;
        const testsCorners = mayBeCovered && !isDense && isControl(entry);
        const uncovered = getUncoveredBox(intersectBoxes(box, viewport), part, testsCorners);
        // A disabled control often has `pointer-events: none`, and is visible nevertheless.
        return uncovered ?? (isDisabled(element) && getComputedStyle(part).pointerEvents === "none" ? box : null);
      })
      .filter(Boolean);
    if (!entry.boxes.length) {
      entries.delete(element);
      continue;
    }
    entry.names = isControl(entry) ? getNames(element) : role === "text" ? [readDisplayedText(element)] : [];
    entry.icon = isControl(entry) ? getIconName(element) : "";
    if (isControl(entry) && !entry.icon && !entry.names.length) entry.icon = getIdentifierWords(element);
  }
  const mergedElements = mergeNestedControls(entries);
  addContexts(entries);
  return { entries, elementBoxes, overlays, mergedElements };
}

const serializeEntry = ({ element, role, names, icon, context, boxes }) => ({
  role,
  names,
  icon,
  context,
  boxes,
  disabled: isDisabled(element),
});

// The scale and offset that map a child frame's CSS pixels to those of this frame.
function getFrameTransform(frame) {
  const { left, top, width, height } = frame.getBoundingClientRect();
  const style = getComputedStyle(frame);
  const [scaleX, scaleY] = [width / frame.offsetWidth || 1, height / frame.offsetHeight || 1];
  return [
    scaleX,
    scaleY,
    left + scaleX * (frame.clientLeft + parseFloat(style.paddingLeft)),
    top + scaleY * (frame.clientTop + parseFloat(style.paddingTop)),
  ];
}

// Maps the serialized controls of a child frame into this frame, without the parts that are hidden here.
function mapFrameControls(frameEntry, controls, includesOffscreen) {
  const [scaleX, scaleY, left, top] = getFrameTransform(frameEntry.element);
  const mapBox = (box) => {
    box = box.map((value, index) => (index % 2 ? top + scaleY * value : left + scaleX * value));
    const visibleBox = intersectBoxes(intersectBoxes(box, frameEntry.boxes[0]), [0, 0, innerWidth, innerHeight]);
    if (!hasExtent(visibleBox)) return includesOffscreen ? box : null;
    return getUncoveredBox(visibleBox, frameEntry.element, false);
  };
  return controls
    .map((control) => ({ ...control, boxes: control.boxes.map(mapBox).filter(Boolean) }))
    .filter((control) => control.boxes.length);
}
