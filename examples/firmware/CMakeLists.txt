# Bare-metal firmware for Corstone-300 that classifies a handwritten digit. See docs/firmware.md.
cmake_minimum_required(VERSION 3.21)
project(firmware LANGUAGES C)

set(MODEL_DIR "${CMAKE_BINARY_DIR}/digits" CACHE PATH "The output of tvm-cmsis compile --name digits")
add_subdirectory("${MODEL_DIR}" digits-build)
target_compile_definitions(digits PRIVATE DIGITS_WEIGHTS_SECTION=".weights")

add_executable(firmware.elf main.c startup.c)
target_link_libraries(firmware.elf PRIVATE digits)
target_link_options(firmware.elf PRIVATE -nostartfiles --specs=rdimon.specs -Wl,--gc-sections
                    "-T${CMAKE_CURRENT_SOURCE_DIR}/corstone-300.ld")

add_custom_target(run qemu-system-arm -M mps3-an547 -display none -nic none -semihosting
                  -kernel $<TARGET_FILE:firmware.elf> DEPENDS firmware.elf VERBATIM)
