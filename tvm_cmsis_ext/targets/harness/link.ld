/* executable.py fills in the names that start with a dollar sign. */
ENTRY(reset)
MEMORY {
    VECTORS : ORIGIN = $vectors, LENGTH = 1K
    FLASH : ORIGIN = $flash_origin, LENGTH = $flash_size
    RAM : ORIGIN = $ram_origin, LENGTH = $ram_size
}
SECTIONS {
    .vectors : { KEEP(*(.vectors)) } > VECTORS
    .text : { code_start = .; *(.text*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .rodata : $constant_spacing { *(.rodata*) . = ALIGN(4); } > FLASH
    .stack (NOLOAD) : { stack_bottom = .; . += $stack_bytes; stack_top = .; } > RAM
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM
    data_load = LOADADDR(.data);
}
