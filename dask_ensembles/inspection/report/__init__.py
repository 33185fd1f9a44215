"""The self-contained HTML report. `page` and `plots` import optional libraries, so import them lazily."""
