"""`zoo.train`: a whole run, from its options to its folder."""
