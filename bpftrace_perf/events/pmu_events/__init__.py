"""The vendors' JSON databases of PMU events and metrics."""
