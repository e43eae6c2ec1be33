"""aclshmem's enumerations, and NVSHMEM's."""

from enum import IntEnum

__all__ = ["ACLSHMEMAtomicOp", "ACLSHMEMCmpOp", "ACLSHMEMSignalOp", "ACLSHMEMTeam", "ACLSHMEMTransport"]

ACLSHMEMCmpOp = IntEnum("ACLSHMEMCmpOp", "EQ NE GT GE LT LE", start=0)
ACLSHMEMSignalOp = IntEnum("ACLSHMEMSignalOp", "SET ADD", start=0)
ACLSHMEMTeam = IntEnum("ACLSHMEMTeam", "INVALID WORLD", start=-1)
ACLSHMEMAtomicOp = IntEnum("ACLSHMEMAtomicOp", "NONE INC ADD AND OR XOR SET SWAP", start=0)
ACLSHMEMTransport = IntEnum("ACLSHMEMTransport", "AUTO UDMA ROCE MTE", start=0)
NVSHMEMCmpOp = IntEnum("NVSHMEMCmpOp", "EQ NE GT LE LT GE", start=0)
NVSHMEMSignalOp = IntEnum("NVSHMEMSignalOp", "SET ADD", start=9)
