"""Layouts, the factors that they cut, strategy infos, and the steps between layouts."""
