"""The compiler: from a program for one device to one for each device of a mesh, with every collective its own."""
