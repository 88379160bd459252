// The state of one frame at the time of a scan, and the test of whether a point still has the same target.

const GUARDED_EVENTS = [
  "pointerdown",
  "mousedown",
  "pointerup",
  "mouseup",
  "click",
  "dblclick",
  "auxclick",
  "contextmenu",
  "dragstart",
];
// Clocks, countdowns, ages, progress and counters in parentheses.
const TICKING_TEXT = new RegExp(
  [
    String.raw`\d+:\d\d(?::\d\d)?(?:\.\d+)?(?:\s?[ap]m\b)?`,
    String.raw`(?:\d+(?:\.\d+)?\s?(?:ms|s|secs?|seconds?|m|mins?|minutes?|h|hours?)\b\s?)+(?:ago)?`,
    String.raw`\b(?:an? |a few )?(?:seconds?|minute|hour) ago|\b(?:just )?now\b`,
    String.raw`\d+(?:\.\d+)?\s?%|\(\d+\)|\bin \d+\b`,
  ].join("|"),
  "gi",
);
const VOLATILE_SELECTOR =
  "progress, [role=progressbar], [role=timer], [role=tooltip], " +
  "[class*=spinner], [id*=spinner], [class*=countdown], [id*=countdown]";
const MAX_SIGNATURE_LENGTH = 1000;
const MAX_SPINNER_SIZE = 100;
// How long a listener may block input if the caller never disarms it.
const ARM_TIMEOUT_MS = 30000;

// Punctuation and symbols that are no sign or currency are dropped: text spinners are made of them.
const stripSymbols = (text) =>
  text.replace(/(?<!\d)\.|\.(?!\d)|-(?!\d)|[^\p{L}\p{N}\p{Sc}\p{Emoji_Presentation}\n.-]/gu, "");
const maskTickingText = (text) => stripSymbols(text.replace(TICKING_TEXT, " "));

const isVolatile = cacheDuringScan((element) => element.matches(VOLATILE_SELECTOR));

// Hidden text is included and buttons are not, so that what a hover reveals changes nothing.
function readSignature({ element, role, contextElement }, cache = new Map()) {
  if (contextElement && !cache.has(contextElement)) {
    cache.set(
      contextElement,
      readText(contextElement, (child) => isButton(child) || isVolatile(child), MAX_SIGNATURE_LENGTH),
    );
  }
  const labels = FIELD_TAGS.has(element.localName) ? [...(element.labels ?? [])] : [];
  const texts = [element, ...labels].map((part) => readText(part, isVolatile));
  return [
    role,
    ...texts,
    element.getAttribute("aria-label"),
    getButtonValue(element),
    cache.get(contextElement),
    texts[0] ? "" : getIconName(element),
    element.getAttribute("href"),
    isDisabled(element),
    element.checked ?? element.getAttribute("aria-checked"),
  ].join("\n");
}

// A fragment counts only if it is a client-side route.
const getRoute = () => location.href.replace(/#(?![/!]).*|#$/, "");

// The entry that receives a click on `element`. A field receives the clicks on its label.
function findEntry(entries, element) {
  const getEntry = (node) => entries.get(node) ?? (node.localName === "label" ? entries.get(node.control) : undefined);
  const receiver = findAncestor(element, getEntry);
  return receiver ? getEntry(receiver) : null;
}

const coversPoint = (entry, x, y) => entry.boxes.some((box) => containsPoint(box, x, y));

// Boxes of the elements that animate without end, of animated images, and of the field that has the caret.
function getAnimatedBoxes(region) {
  const roots = new Set([document, region.getRootNode()]);
  const elements = [...roots]
    .flatMap((root) => root.getAnimations())
    .filter((animation) => animation.effect?.getTiming().iterations === Infinity)
    .flatMap(({ effect }) => [effect.target, ...effect.target.children]);
  elements.push(
    ...region.querySelectorAll(`${VOLATILE_SELECTOR}, img[src*='.gif'], svg:has(animate, animateTransform)`),
  );
  const boxes = elements
    .map(getBox)
    .filter(
      ([x1, y1, x2, y2]) =>
        Math.min(x2 - x1, y2 - y1) <= MAX_SPINNER_SIZE && (x2 - x1) * (y2 - y1) <= MAX_SPINNER_SIZE ** 2,
    )
    .map(([x1, y1, x2, y2]) => {
      // The bounding box of a rotating square varies by a factor of √2.
      const margin = 0.21 * Math.min(x2 - x1, y2 - y1);
      return [x1 - margin, y1 - margin, x2 + margin, y2 + margin];
    });
  const focused = region.getRootNode().activeElement;
  if (focused && /^(textbox|searchbox|spinbutton|combobox)$/.test(getDeclaredRole(focused)))
    boxes.push(getBox(focused));
  return boxes;
}

// Boxes from the start of each ticking text to the end of its element, since its width varies.
function getTickingTextBoxes(region) {
  const boxes = [];
  const walker = document.createTreeWalker(region, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode());) {
    const start = node.data.search(TICKING_TEXT);
    if (start < 0) continue;
    const range = new Range();
    range.setStart(node, start);
    range.setEnd(node, node.length);
    const { left, top, right, bottom, height } = range.getBoundingClientRect();
    boxes.push([left - height / 4, top, right + height, bottom]);
  }
  return boxes;
}

function scanWithSignatures(includesOffscreen) {
  const scan = scanFrame(includesOffscreen);
  const signatureCache = new Map();
  for (const entry of scan.entries.values()) entry.signature = readSignature(entry, signatureCache);
  return scan;
}

function createFrameState(includesOffscreen) {
  const { entries, elementBoxes, overlays, mergedElements } = runScan(() => scanWithSignatures(includesOffscreen));
  const entryList = [...entries.values()];
  const route = getRoute();
  let listeners = new AbortController();
  let blockReason = null;

  // Ticking text may change unless it is all that tells this entry from another, as in a list of time slots.
  function allowsTicking(entry) {
    const masked = maskTickingText(entry.signature);
    return !entryList.some(
      (other) => other !== entry && other.role === entry.role && maskTickingText(other.signature) === masked,
    );
  }

  function hasSameSignature(entry, signature) {
    if (stripSymbols(signature) === stripSymbols(entry.signature)) return true;
    return maskTickingText(signature) === maskTickingText(entry.signature) && allowsTicking(entry);
  }

  // Null if the target at (x, y) is the one that the scan saw there. Otherwise the reason.
  function getChangeReason(x, y) {
    if (getRoute() !== route) return "the page navigated";
    const topmost = getElementAt(x, y);
    if (!topmost) return "the point is outside the viewport";
    const entry = findEntry(entries, topmost);
    const receiver = findAncestor(
      topmost,
      (node) => entries.has(node) || (getDeclaredRole(node) && !mergedElements.has(node)),
    );
    const isNewControl = receiver && !entries.has(receiver);
    if (entry && !isNewControl) {
      const wasAtPoint =
        entry.parts.some(([, box]) => containsPoint(box, x, y)) ||
        (elementBoxes.has(topmost) && containsPoint(elementBoxes.get(topmost), x, y));
      if (!wasAtPoint) return "another element moved under the point";
      const isFormerCover = ([overlay, box]) =>
        containsPoint(box, x, y) &&
        !containsElement(overlay, entry.element) &&
        !containsElement(entry.element, overlay);
      if (!coversPoint(entry, x, y) && overlays.some(isFormerCover))
        return "the element that covered the point has gone";
      if (entry.role === "frame" || entry.role === "opaque") {
        const isInPlace = getBox(entry.element).every(
          (value, index) => Math.abs(value - elementBoxes.get(entry.element)[index]) < 1,
        );
        if (!isInPlace) return "the element under the point moved";
      }
      const context = entry.contextElement;
      if (!context || context.isConnected) {
        if (!hasSameSignature(entry, readSignature(entry))) return "the text or state of the target changed";
        if (isControl(entry)) return null;
      }
    }
    const expected = entryList
      .filter((candidate) => coversPoint(candidate, x, y))
      .sort((a, b) => isControl(b) - isControl(a) || getArea(a.boxes[0]) - getArea(b.boxes[0]))[0];
    if (expected && (!expected.element.isConnected || expected.contextElement?.isConnected === false)) {
      // A framework may replace the elements by equal ones.
      const replacement = findEntry(runScan(() => scanFrame(false)).entries, topmost);
      const isEqual = replacement && hasSameSignature(expected, readSignature(replacement));
      return isEqual ? null : "the target was replaced";
    }
    if (isNewControl) return "another control is under the point";
    if (entry && entry === expected) return null;
    const previousBox = elementBoxes.get(topmost);
    if (!previousBox || !containsPoint(previousBox, x, y)) return "another element is under the point";
    const isStillThere =
      !expected ||
      expected.parts.some(
        ([part]) => part.checkVisibility({ visibilityProperty: true }) && containsPoint(getBox(part), x, y),
      );
    return isStillThere ? null : "the target moved or disappeared";
  }

  return {
    serialize: () =>
      JSON.stringify({
        controls: entryList.map(serializeEntry),
        language: document.documentElement?.lang ?? "",
        scale: devicePixelRatio * visualViewport.scale,
        offset: [visualViewport.offsetLeft, visualViewport.offsetTop],
        size: [innerWidth, innerHeight],
      }),

    getElement: (index) => entryList[index].element,

    findIndex: (element) => entryList.indexOf(findEntry(entries, element)),

    locateFrame: (frame) =>
      entries.has(frame) ? [entryList.indexOf(entries.get(frame)), getFrameTransform(frame)] : null,

    mapFrameControls: (index, controls) =>
      JSON.stringify(mapFrameControls(entryList[index], JSON.parse(controls), includesOffscreen)),

    // The boxes whose pixels identify the target at (x, y), and those within them that change by themselves.
    getTargetRegions(x, y) {
      const topmost = getElementAt(x, y) ?? document.documentElement;
      const entry = findEntry(entries, topmost);
      const frameIndex = entry?.role === "frame" ? entryList.indexOf(entry) : null;
      const isDescribed = entry && (isControl(entry) || entry.role === "text");
      const context = isDescribed
        ? entry.contextElement
        : findAncestor(topmost, (node) => node.matches(`${ROW_SELECTOR}, li`));
      const included = isDescribed ? [...entry.boxes] : [[x - 48, y - 24, x + 48, y + 24]];
      if (context) {
        const [top, bottom] = getHeight(context) > MAX_ROW_HEIGHT ? [y - 24, y + 24] : [0, innerHeight];
        included.push(intersectBoxes(getBox(context), [0, top, innerWidth, bottom]));
      }
      const regions = [entry?.element ?? topmost, context].filter(Boolean);
      const excluded = regions.flatMap(getAnimatedBoxes);
      if (!isDescribed || allowsTicking(entry)) excluded.push(...regions.flatMap(getTickingTextBoxes));
      return { included, excluded, frameIndex };
    },

    // Tests the point now and, if `blocksInput`, again inside the event that presses the button. A failed
    // test there cancels the events of that action before the page's elements receive them.
    arm(x, y, blocksInput) {
      const reason = getChangeReason(x, y);
      const entry = findEntry(entries, getElementAt(x, y));
      if (!reason && blocksInput) {
        listeners.abort();
        listeners = new AbortController();
        blockReason = null;
        let isTested = false;
        const intercept = (event) => {
          if (!event.isTrusted) return;
          // Later events follow the page's own reaction to the press, such as a menu that opens.
          if (!isTested) blockReason = getChangeReason(x, y);
          isTested = true;
          if (!blockReason) return;
          event.preventDefault();
          event.stopImmediatePropagation();
        };
        const signal = AbortSignal.any([listeners.signal, AbortSignal.timeout(ARM_TIMEOUT_MS)]);
        for (const type of GUARDED_EVENTS) addEventListener(type, intercept, { capture: true, signal });
      }
      return { reason, frameIndex: entry?.role === "frame" ? entryList.indexOf(entry) : null };
    },

    // Removes the listeners. Returns the reason for which they cancelled the action, or null.
    disarm() {
      listeners.abort();
      const reason = blockReason;
      blockReason = null;
      return reason;
    },
  };
}
