# Bare-metal firmware for Corstone-300 that listens for keywords. See docs/audio.md.
cmake_minimum_required(VERSION 3.21)
project(listener LANGUAGES C)

set(BOARD "${CMAKE_CURRENT_SOURCE_DIR}/../firmware")
add_subdirectory("${CMAKE_BINARY_DIR}/model" model-build)

add_executable(listener.elf main.c "${BOARD}/startup.c")
target_compile_definitions(listener.elf PRIVATE SOUND_FILE="sentence.pcm")
target_link_libraries(listener.elf PRIVATE keywords)
target_link_options(listener.elf PRIVATE -nostartfiles --specs=rdimon.specs -Wl,--gc-sections
                    "-T${BOARD}/corstone-300.ld")
add_custom_target(run qemu-system-arm -M mps3-an547 -display none -nic none -semihosting
                  -kernel $<TARGET_FILE:listener.elf> DEPENDS listener.elf VERBATIM)
