"""`capsjax check-device`: is the kernel right on this machine's device, and is it faster?"""

# ruff: noqa: F401
from capsjax._device_check._command import check_device
from capsjax._device_check._process import PartError, in_own_process
