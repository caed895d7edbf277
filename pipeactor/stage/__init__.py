"""The actor that every rank runs. It joins the channel, the programs and the schedules."""
