/* Each kind of memory lies apart, so that an access beyond one of them faults. All are in the DDR of QEMU's AN547. */
SECTIONS {
  .vectors 0x00000000 : { KEEP(*monitor.o(.vectors)) }
  .monitor 0x00001000 : { KEEP(*monitor.o(.text .text.* .rodata .rodata.*)) }
  .monitor_data 0x20000000 (NOLOAD) : { *monitor.o(.bss .bss.*) }

  .text 0x60000000 : { *(.text .text.*) harness_start = .; *(.harness.*) harness_end = .; }
  .rodata 0x61000000 : { *(.rodata .rodata.*) }
  .data 0x70000000 : { *(.data .data.*) *(.bss .bss.* COMMON) }
  .arena 0x80000000 (NOLOAD) : { *(.arena) }

  /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
