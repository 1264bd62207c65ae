"""One trainer and one predictor for every network."""
