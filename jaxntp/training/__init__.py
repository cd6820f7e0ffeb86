"""The train step, its optimizer and the loop around it; and the driver that joins them to data and a run folder."""
