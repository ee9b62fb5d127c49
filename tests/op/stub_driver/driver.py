"""Triton's own CUDA driver and launcher over libcuda.c, and a record of the launches that reach it."""

import ctypes
import os
import re
import struct
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

LAUNCH_CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)
# How to read each type of parameter that PTX declares. The 128 bytes are a tensor map.
FORMATS = {".u32": "i", ".b32": "i", ".u64": "q", ".b64": "q", ".f32": "f", "[128]": "7Q"}


class StubDriver:
    """Once this exists, its process launches kernels on CPU tensors, and none of them runs."""

    def __init__(self, folder):
        self.launches = []
        self._kernels = {}
        library = folder / "libcuda.so.1"
        source, headers = Path(__file__).with_name("libcuda.c"), Path(nvidia.__file__).with_name("include")
        flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        self._callback = LAUNCH_CALLBACK(self._record)
        # Once it is loaded, whatever asks for libcuda.so.1 gets this one.
        ctypes.CDLL(str(library)).set_launch_callback(self._callback)
        self._activate()

    def _activate(self):
        driver, load = nvidia.CudaDriver(), CompiledKernel._init_handles
        # Triton asks PyTorch these three, and not the driver.
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)

        def load_and_note(kernel):
            load(kernel)
            self._kernels[kernel.function] = kernel

        CompiledKernel._init_handles = load_and_note

    def _record(self, name, function, programs, threads, shared_bytes, parameters):
        """Read the parameters as the compiled kernel declares them, which is how a GPU would."""
        kernel, values = self._kernels[function], []
        entry = re.search(r"\.entry [^)]*", kernel.asm["ptx"])[0]
        for place, declaration in enumerate(re.findall(r"\.param .*", entry)):
            layout = next(layout for kind, layout in FORMATS.items() if kind in declaration)
            values += struct.unpack(layout, ctypes.string_at(parameters[place], struct.calcsize(layout)))
        assert shared_bytes == kernel.metadata.shared
        self.launches.append(
            {"kernel": name.decode(), "programs": programs, "threads": threads, "parameters": values}
        )
