/* Runs on QEMU's AN547, and lets the host read, write and call firmware through semihosting.
 *
 * During a call, the memory protection unit admits only the regions that the host has set. The system counter measures
 * the call, and SysTick samples where it runs. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t*)(address))
#define SYST_CSR REGISTER(0xe000e010)
#define SYST_RVR REGISTER(0xe000e014)
#define SYST_CVR REGISTER(0xe000e018)
#define CFSR REGISTER(0xe000ed28)
#define MMFAR REGISTER(0xe000ed34)
#define CPACR REGISTER(0xe000ed88)
#define MPU_CTRL REGISTER(0xe000ed94)
#define MPU_RNR REGISTER(0xe000ed98)
#define MPU_RBAR REGISTER(0xe000ed9c)
#define MPU_RLAR REGISTER(0xe000eda0)
#define COUNTER_CONTROL REGISTER(0x58100000)
#define COUNTER_LOW REGISTER(0x58100008)
#define COUNTER_HIGH REGISTER(0x5810000c)

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18 };
enum { READ, WRITE, PROTECT, CALL, RESUME };

static uint32_t commands, answers, stack[256];
static uint64_t paused;
static struct {
  uint32_t count, addresses[1 << 16];
} samples __attribute__((used));

static uint32_t semihost(uint32_t operation, uintptr_t first, uintptr_t second, uint32_t third) {
  const uint32_t block[] = {first, second, third};
  register uint32_t result __asm__("r0") = operation;
  register const uint32_t* argument __asm__("r1") = block;
  __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(argument) : "memory");
  return result;
}

/* A pipe may take or give only a part. Once it is closed, the host is gone. */
static void transfer(uint32_t operation, uintptr_t address, uint32_t size) {
  while (size) {
    const uint32_t left = semihost(operation, operation == SYS_READ ? commands : answers, address, size);
    if (left >= size) semihost(SYS_EXIT, 0, 0, 0);
    address += size - left, size = left;
  }
}

static uint64_t now(void) {
  const uint32_t high = COUNTER_HIGH, low = COUNTER_LOW, later = COUNTER_HIGH;
  return (uint64_t)(high + ((later - high) & ~low >> 31)) << 32 | low;
}

__attribute__((naked)) static uint32_t call_on(uint32_t first, uint32_t second, uint32_t function, uint32_t top) {
  __asm__("push {r4, lr}\n mov r4, sp\n mov sp, r3\n blx r2\n mov sp, r4\n pop {r4, pc}");
}

/* The host subtracts these 7 instructions for each sample. */
__attribute__((naked)) static void on_tick(void) {
  __asm__(
      "ldr r0, =samples\n ldr r1, [r0]\n adds r1, #1\n str r1, [r0]\n"
      "ldr r2, [sp, #24]\n str r2, [r0, r1, lsl #2]\n bx lr");
}

static void on_fault(void) {
  MPU_CTRL = 0;
  const uint32_t answer[] = {CFSR | 1u << 31, MMFAR, 0, 0, 0};
  transfer(SYS_WRITE, (uintptr_t)answer, sizeof(answer));
  semihost(SYS_EXIT, 0, 0, 0);
}

__attribute__((naked)) void monitor_return(void) { __asm__("bx lr"); }

static void call(const uint32_t* arguments) {
  samples.count = 0, paused = 0;
  SYST_RVR = arguments[4], SYST_CVR = 0;
  const uint64_t start = now();
  SYST_CSR = 7, MPU_CTRL = 1;
  const uint32_t result = call_on(arguments[0], arguments[1], arguments[2], arguments[3]);
  MPU_CTRL = 0, SYST_CSR = 0;
  const uint64_t ticks = now() - start - paused;
  const uint32_t answer[] = {0, result, (uint32_t)ticks, (uint32_t)(ticks >> 32), samples.count};
  transfer(SYS_WRITE, (uintptr_t)answer, sizeof(answer));
  transfer(SYS_WRITE, (uintptr_t)samples.addresses, 4 * samples.count);
}

static void obey(void) {
  for (uint32_t command[6];;) {
    transfer(SYS_READ, (uintptr_t)command, sizeof(command));
    if (command[0] == READ) transfer(SYS_WRITE, command[1], command[2]);
    if (command[0] == WRITE) transfer(SYS_READ, command[1], command[2]);
    if (command[0] == PROTECT) MPU_RNR = command[1], MPU_RBAR = command[2], MPU_RLAR = command[3];
    if (command[0] == CALL) call(command + 1);
    if (command[0] == RESUME) return;
  }
}

/* The firmware asks the host to be its NPU. That time is not the firmware's. */
__attribute__((used)) static void on_request(uint32_t request) {
  MPU_CTRL = 0;
  const uint64_t start = now();
  const uint32_t answer[] = {1, request, 0, 0, 0};
  transfer(SYS_WRITE, (uintptr_t)answer, sizeof(answer));
  obey();
  paused += now() - start;
  MPU_CTRL = 1;
}

/* It runs on the part of the monitor's stack that a call leaves free. */
__attribute__((naked)) static void on_supervisor_call(void) {
  __asm__("ldr r0, [sp]\n mov r1, sp\n ldr r2, =stack + 512\n mov sp, r2\n push {r1, lr}\n bl on_request\n"
          "pop {r1, lr}\n mov sp, r1\n bx lr");
}

static void serve(void) {
  CPACR = 0xfu << 20, COUNTER_CONTROL = 1;
  __asm__ volatile("isb" ::: "memory");
  commands = semihost(SYS_OPEN, (uintptr_t) "/dev/stdin", 1, 10);
  answers = semihost(SYS_OPEN, (uintptr_t) "/dev/stdout", 5, 11);
  obey();
}

__attribute__((section(".vectors"), used)) static const void* const vectors[] = {
    stack + 256, serve, on_fault, on_fault, [11] = on_supervisor_call, [15] = on_tick,
};
