"""The rules that replace atomic additions by a sort and a sum over each segment."""
