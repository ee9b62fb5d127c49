"""Running a corpus through the loop: in order, across processes, and into a folder."""
