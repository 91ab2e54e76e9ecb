"""The `fairness` workflow and the fairness studies on land-cover data."""
