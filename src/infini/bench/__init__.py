"""The measurements behind `infini bench`. docs/performance.md describes the method."""
