// Places a chart's labels by their measured sizes, so that they stay inside it and apart at any width.

const GAP_PX = 13;
const MOST_LINES_AWAY = 14;

const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

const contains = (outer, inner) =>
  outer.left <= inner.left &&
  inner.right <= outer.right &&
  outer.top <= inner.top &&
  inner.bottom <= outer.bottom;

/** The boxes where a label may stand, nearest to its point first. */
function* placesAround(x, y, { width, height }, prefersLeft) {
  const sides = [x + GAP_PX, x - GAP_PX - width];
  if (prefersLeft) sides.reverse();
  for (let away = 0; away <= MOST_LINES_AWAY; away += 0.5)
    for (const left of sides)
      for (const lines of [away, -away]) yield new DOMRect(left, y + (lines - 0.5) * height, width, height);
}

/** Each of `marks` has a `point`, its `label` and the `leader` that joins them. No label covers `captions`. */
export function placeLabels(plot, marks, captions) {
  const bounds = plot.getBoundingClientRect();
  const taken = [...captions, ...marks.map(({ point }) => point)].map((node) => node.getBoundingClientRect());
  for (const { point, label, leader, prefersLeft } of marks) {
    const { left, top, width, height } = point.getBoundingClientRect();
    const [x, y] = [left + width / 2, top + height / 2];
    const place = placesAround(x, y, label.getBoundingClientRect(), prefersLeft).find(
      (box) => contains(bounds, box) && !taken.some((other) => overlap(box, other)),
    );
    // With no room at all, the point's tooltip and the table still name it.
    for (const node of [label, leader]) node.style.visibility = place ? "" : "hidden";
    if (!place) continue;
    taken.push(place);
    const [dx, dy] = [place.left > x ? GAP_PX - 2 : 2 - GAP_PX, place.top + place.height / 2 - y];
    label.style.translate = `${place.left - bounds.left}px ${place.top - bounds.top}px`;
    Object.assign(leader.style, {
      width: `${dy ? Math.hypot(dx, dy) : 0}px`,
      rotate: `${Math.atan2(dy, dx)}rad`,
    });
  }
}

/** Hides every other tick, or more, until none touches the next. */
export function thinTicks(ticks) {
  const boxes = ticks.map((tick) => tick.getBoundingClientRect());
  const spacing = (boxes[1].left + boxes[1].right - boxes[0].left - boxes[0].right) / 2;
  const every = Math.ceil((Math.max(...boxes.map(({ width }) => width)) + GAP_PX / 2) / spacing);
  ticks.forEach((tick, index) => (tick.style.visibility = index % every ? "hidden" : ""));
}
