ENTRY(reset)
MEMORY {
    ITCM : ORIGIN = 0x00000000, LENGTH = 512K
    DTCM : ORIGIN = 0x20000000, LENGTH = 512K
    DDR : ORIGIN = 0x60000000, LENGTH = 256M
}
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > ITCM
    .ARM.exidx : { *(.ARM.exidx*) } > ITCM
    .weights : { *(.weights) } > DDR
    .data : { data_start = .; *(.data*) data_end = .; } > DTCM AT > ITCM
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > DTCM
    data_load = LOADADDR(.data);
    end = ALIGN(bss_end, 8); /* of static data: printf's heap begins here */
    stack_top = ORIGIN(DTCM) + LENGTH(DTCM);
}
