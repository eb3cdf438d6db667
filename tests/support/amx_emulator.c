// Carries out AMX's integer instructions on a CPU that lacks them, so that the tests can run the real machine code.
//
// Each such instruction raises SIGILL. The handler decodes it, does what Intel's manual says, and skips it. As on the
// real unit, a register that is not configured, or whose shape does not fit, ends the process.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum Prefix { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum Opcode { CONFIGURE_OR_ZERO = 0x49, LOAD_OR_STORE = 0x4b, DOT_BYTES = 0x5e };

typedef struct {
  uint8_t palette;
  uint8_t reserved[15];
  uint16_t row_bytes[16];
  uint8_t num_rows[16];
} Config;

static _Thread_local Config config;
static _Thread_local uint8_t tiles[8][16][64];
static _Atomic long num_dot_products;

long count_dot_products(void) { return num_dot_products; }

static void require(int condition) {
  if (!condition) abort();
}

static int64_t general_register(const greg_t *registers, int number) {
  static const int places[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  return registers[places[number]];
}

// A memory operand. A tile's loads and stores use the scaled index as the stride between rows.
typedef struct {
  uint8_t *base;
  int64_t scaled_index;
  const uint8_t *next_instruction;
} Address;

static Address decode_address(const uint8_t *instruction, const greg_t *registers) {
  const int high_index = instruction[1] & 0x40 ? 0 : 8;
  const int high_base = instruction[1] & 0x20 ? 0 : 8;
  const int mode = instruction[4] >> 6;
  int base = instruction[4] & 7;
  const uint8_t *next = instruction + 5;
  const int is_relative = mode == 0 && base == 5;

  Address address = {0};
  if (base == 4) {
    const int index = (*next >> 3 & 7) + high_index;
    if (index != 4) address.scaled_index = general_register(registers, index) << (*next >> 6);
    base = *next++ & 7;
    require(mode != 0 || base != 5);
  }

  int32_t displacement = 0;
  if (mode == 1) displacement = (int8_t)*next++;
  if (mode == 2 || is_relative) {
    memcpy(&displacement, next, sizeof displacement);
    next += sizeof displacement;
  }
  const int64_t origin = is_relative ? (int64_t)next : general_register(registers, base + high_base);
  address.base = (uint8_t *)origin + displacement;
  address.next_instruction = next;
  return address;
}

static void configure(const void *source) {
  memcpy(&config, source, sizeof config);
  require(config.palette == 1);
  for (int i = 0; i < 15; i++) require(config.reserved[i] == 0);
  for (int tile = 0; tile < 16; tile++) {
    require(config.num_rows[tile] <= (tile < 8 ? 16 : 0) && config.row_bytes[tile] <= 64);
    require((config.num_rows[tile] == 0) == (config.row_bytes[tile] == 0));
  }
  memset(tiles, 0, sizeof tiles);
}

static void load_or_store(int tile, Address address, int is_store) {
  require(config.num_rows[tile] && config.row_bytes[tile] % 4 == 0);
  for (int row = 0; row < config.num_rows[tile]; row++) {
    uint8_t *memory = address.base + row * address.scaled_index;
    if (is_store) memcpy(memory, tiles[tile][row], config.row_bytes[tile]);
    else memcpy(tiles[tile][row], memory, config.row_bytes[tile]);
  }
}

static void dot_bytes(int sums, int left, int right, int prefix) {
  require(sums != left && sums != right && left != right && config.num_rows[sums]);
  require(config.num_rows[sums] == config.num_rows[left] && config.row_bytes[sums] == config.row_bytes[right]);
  require(config.row_bytes[left] == 4 * config.num_rows[right]);
  const int is_left_signed = prefix == PREFIX_F2 || prefix == PREFIX_F3;
  const int is_right_signed = prefix == PREFIX_F2 || prefix == PREFIX_66;

  for (int row = 0; row < config.num_rows[sums]; row++) {
    for (int column = 0; column < config.row_bytes[sums] / 4; column++) {
      int32_t sum;
      memcpy(&sum, &tiles[sums][row][4 * column], sizeof sum);
      for (int k = 0; k < config.row_bytes[left]; k++) {
        const uint8_t a = tiles[left][row][k];
        const uint8_t b = tiles[right][k / 4][4 * column + k % 4];
        sum += (is_left_signed ? (int8_t)a : a) * (is_right_signed ? (int8_t)b : b);
      }
      memcpy(&tiles[sums][row][4 * column], &sum, sizeof sum);
    }
  }
  num_dot_products++;
}

// An instruction has a VEX prefix of three bytes, an opcode, and a byte that names its registers.
static void emulate(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *instruction = (const uint8_t *)registers[REG_RIP];
  require(instruction[0] == 0xc4 && (instruction[1] & 0x1f) == 2);
  const int prefix = instruction[2] & 3;
  const int opcode = instruction[3];
  const int tile = instruction[4] >> 3 & 7;
  const uint8_t *next = instruction + 5;

  if (opcode == DOT_BYTES) {
    dot_bytes(tile, instruction[4] & 7, ~instruction[2] >> 3 & 7, prefix);
  } else if (opcode == CONFIGURE_OR_ZERO && prefix == PREFIX_F2) {
    require(config.num_rows[tile]);
    memset(tiles[tile], 0, sizeof tiles[tile]);
  } else {
    require(opcode == LOAD_OR_STORE || (opcode == CONFIGURE_OR_ZERO && prefix == NO_PREFIX));
    const Address address = decode_address(instruction, registers);
    if (opcode == LOAD_OR_STORE) load_or_store(tile, address, prefix == PREFIX_F3);
    else configure(address.base + address.scaled_index);
    next = address.next_instruction;
  }
  registers[REG_RIP] = (greg_t)next;
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL); }
