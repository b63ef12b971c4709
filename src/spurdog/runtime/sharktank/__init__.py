"""Runs the `prefill_bsN` and `decode_bsN` programs that sharktank exports."""
