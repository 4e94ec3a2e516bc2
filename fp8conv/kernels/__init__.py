"""The compiled kernels in terms of formats and addresses, for conversions and `ops` alike."""
