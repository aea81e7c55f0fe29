"""Speed, as ratios paired in one run. docs/performance.md has the current figures."""
