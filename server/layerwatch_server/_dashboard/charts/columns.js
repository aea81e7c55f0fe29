// Which steps each column of a picture covers.

const GAP_RATIO = 2.5;

/**
 * The edges of the columns, and each one's place among them. A column covers the steps that it was
 * measured in. So that it can be seen, it may be up to `reach` steps wide, but it never goes into a
 * gap, or up to one of the `cuts`: steps at which something is known to have happened.
 */
export function columnsOf({ steps, last_steps: lasts }, { reach = Infinity, cuts = [] } = {}) {
  const pause = (at) => steps[at + 1] - lasts[at] || 0;
  const edges = [];
  const places = steps.map((step, at) => {
    const place = edges.push(step) - 1;
    const usual = Math.max(pause(at - 1), pause(at + 1));
    const isGap = pause(at - 1) && pause(at + 1) && pause(at) > GAP_RATIO * usual;
    const isOpen = at === steps.length - 1;
    const end = Math.min(
      isGap
        ? lasts[at] + usual
        : isOpen && reach === Infinity
          ? lasts[at] + (usual || 1)
          : Infinity,
      Math.max(lasts[at] + 1, step + reach),
      ...cuts.filter((cut) => cut > lasts[at]),
    );
    if (isOpen || end < steps[at + 1]) edges.push(end);
    return place;
  });
  return { edges, places };
}
