"""--format arduino: Arduino's own builder makes the example sketch for a board of ours, which QEMU runs."""

import shutil

import pytest
from bare_metal import DIGITS, EXAMPLE, boot, call, link_flags

from tvm_cmsis_ext import api

pytestmark = pytest.mark.relax

# As in Arduino's SAMD core, the assembly's recipe does not name the CPU.
PLATFORM = """
name=QEMU
version=1.0.0
flags=-mcpu={build.mcu} -mthumb -Os -Wall -Wextra -Werror -ffunction-sections -fdata-sections -DF_CPU=25000000
source={includes} "{source_file}"
files={source} -o "{object_file}"
recipe.c.o.pattern=arm-none-eabi-gcc -c -std=gnu11 {flags} {files}
recipe.cpp.o.pattern=arm-none-eabi-g++ -c -std=gnu++11 -fno-exceptions {flags} {files}
recipe.preproc.macros=arm-none-eabi-g++ -E -x c++ {flags} {source} -o "{preprocessed_file_path}"
recipe.S.o.pattern=arm-none-eabi-gcc -c -x assembler-with-cpp {files}
recipe.ar.pattern=arm-none-eabi-ar rcs "{archive_file_path}" "{object_file}"
recipe.c.combine.pattern=arm-none-eabi-gcc {flags} %s {object_files} "{archive_file_path}" -o a.elf
"""
ARDUINO_H = """
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>
struct SerialPort {
    void begin(long) const {}
    void print(const char *text) const { fputs(text, stdout); }
};
extern const SerialPort Serial;
inline unsigned long micros() { static unsigned long now; return now += 3; }
inline void delay(unsigned long) { fflush(stdout), _exit(0); }
void setup(), loop();
"""
MAIN = '#include "Arduino.h"\nconst SerialPort Serial;\nint main() { for (setup();;) loop(); }\n'


@pytest.mark.skipif(not shutil.which("arduino-builder"), reason="needs arduino-builder")
@pytest.mark.parametrize("cpu", ["cortex-m0plus", "cortex-m4"])
def test_the_sketch_prints_a_log_that_run_reads(cpu, tmp_path):
    api.compile(DIGITS, cpu, tmp_path / "libraries" / "digits", name="digits", format="arduino")
    board, build = tmp_path / "hardware" / "test" / "arm", tmp_path / "build"
    files = {
        "platform.txt": PLATFORM % " ".join(["-Wl,-ureset", *link_flags(tmp_path)]),
        "boards.txt": f"qemu.name=QEMU\nqemu.build.board=QEMU\nqemu.build.core=bare\nqemu.build.mcu={cpu}\n",
        "cores/bare/Arduino.h": ARDUINO_H,
        "cores/bare/main.cpp": MAIN,
        "cores/bare/startup.c": (EXAMPLE / "startup.c").read_text(),
    }
    (board / "cores" / "bare").mkdir(parents=True)
    for name, text in files.items():
        (board / name).write_text(text)
    build.mkdir()
    folders = "-hardware /usr/share/arduino-builder -hardware hardware -tools /usr/share/arduino-builder"
    sketch = "libraries/digits/examples/SelfTest/SelfTest.ino"
    options = f"{folders} -libraries libraries -fqbn test:arm:qemu -build-path {build} {sketch}"
    assert "WARNING" not in call("arduino-builder", *options.split(), cwd=tmp_path)

    (tmp_path / "log").write_text(boot(tmp_path / "a.elf", cpu))
    measured = api.run(DIGITS, cpu, measured=tmp_path / "log", profile=False).measured
    assert (measured.wrong_values, measured.cycles) == (0, 3 * 25)
