"""The science: arrays in, arrays out, inputs unchanged."""
