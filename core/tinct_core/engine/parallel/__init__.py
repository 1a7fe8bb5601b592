"""Several devices and machines: a file for each strategy, behind `Strategy`, and what starts and joins the ranks."""
