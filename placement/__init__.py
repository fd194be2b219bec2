"""Decides where a model goes: (ModelSpec, Hardware, Workload) -> Plan. No tensors here."""
