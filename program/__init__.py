"""From a model and its layouts to the instructions that one rank runs."""
