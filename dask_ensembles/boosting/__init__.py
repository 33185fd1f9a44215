"""Train boosted models: workers build histograms, and a loop sums them and chooses the splits."""
