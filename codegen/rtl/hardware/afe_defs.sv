// The commands, and the other types that the modules share. afe_mla_packing.c packs commands in this order.
//
// These declarations are in the compilation unit, so read all files as one, in the order of their names.

localparam int INDEX_BITS = 24;
localparam int ADDRESS_BITS = 32;
localparam int COUNT_BITS = 32;
localparam int SUM_BITS = 32;
localparam int SUM_BYTES = SUM_BITS / 8;

typedef logic [INDEX_BITS-1:0] index_t;
typedef logic [ADDRESS_BITS-1:0] address_t;
typedef logic [COUNT_BITS-1:0] count_t;
typedef logic [SUM_BITS-1:0] sum_t;
typedef logic [LANE_BITS-1:0] lane_t;    // a count of lanes, or a lane's index along a loop
typedef logic [PLACE_BITS-1:0] place_t;  // a byte's position among those that one step needs
typedef logic [SLOT_BITS-1:0] slot_t;    // one of a column's sums

// A layer's loops are B, OY, OX, G and K, which lie across the columns, and FY, FX and C, which lie down the rows.
localparam int OUTPUT_LOOPS = 5;
localparam int REDUCED_LOOPS = 3;
localparam int LOOPS = OUTPUT_LOOPS + REDUCED_LOOPS;
localparam int LOOP_B = 0, LOOP_OY = 1, LOOP_OX = 2, LOOP_G = 3, LOOP_K = 4, LOOP_FY = 5, LOOP_FX = 6;
// One more loop runs over the parts of operands that are wider than a multiplier. The weights' change the fastest.
localparam int LOOP_PART = LOOPS;
localparam int ALL_LOOPS = LOOPS + 1;

// ---- Memory ----

localparam int PORT_BITS = 6;
localparam int LENGTH_BITS = 16;
localparam int CLIENT_BITS = 8;
localparam int TICKET_BITS = 12;
localparam int TAG_BITS = CLIENT_BITS + TICKET_BITS;

// A beat: consecutive bytes, at any alignment, that pass through a port in one cycle.
typedef struct packed {
  address_t               address;
  logic [LENGTH_BITS-1:0] length;
  logic                   opens_burst;
} beat_t;
localparam int BEAT_BITS = ADDRESS_BITS + LENGTH_BITS + 1;

// What a unit asks of the memories. Each has one client that reads, and perhaps one that writes.
typedef struct packed {
  logic [PORTS-1:0]    wants;  // one-hot, or none
  beat_t               beat;
  logic [TAG_BITS-1:0] tag;    // comes back with the data
} read_t;
localparam int READ_BITS = PORTS + BEAT_BITS + TAG_BITS;

typedef struct packed {
  logic [PORTS-1:0]         wants;
  beat_t                    beat;
  logic [WRITE_BYTES-1:0]   mask;
  logic [8*WRITE_BYTES-1:0] data;
} write_t;
localparam int WRITE_BITS = PORTS + BEAT_BITS + 9 * WRITE_BYTES;

// What the ports have read.
typedef struct packed {
  logic [PORTS-1:0]                   valid;
  logic [PORTS-1:0][CLIENT_BITS-1:0]  clients;
  logic [PORTS-1:0][TICKET_BITS-1:0]  tickets;
  logic [PORTS-1:0][8*READ_BYTES-1:0] data;
} replies_t;

// Runs of consecutive bytes, under a nest of loops whose first is the innermost.
typedef struct packed {
  logic [PORT_BITS-1:0]               port;
  address_t                           base;
  address_t                           run;
  logic [LOOPS-1:0][INDEX_BITS-1:0]   counts;
  logic [LOOPS-1:0][ADDRESS_BITS-1:0] strides;
} pattern_t;
localparam int PATTERN_BITS = PORT_BITS + 2 * ADDRESS_BITS + LOOPS * (INDEX_BITS + ADDRESS_BITS);

// An operand, as a step's lanes see it. The element at some indices lies at base + sum(index * stride), and the lane
// with some indices within the step finds it at sum(index * place).
typedef struct packed {
  logic [PORT_BITS-1:0]               port;
  address_t                           base;
  place_t                             run;
  logic [LOOPS-1:0]                   walked;  // the loops with a run for each lane
  logic [2:0]                         size;    // the bytes of an element
  logic                               is_signed;
  logic [LOOPS-1:0][ADDRESS_BITS-1:0] strides;
  logic [LOOPS-1:0][PLACE_BITS-1:0]   places;
} stream_t;
localparam int STREAM_BITS = PORT_BITS + ADDRESS_BITS + PLACE_BITS + LOOPS + 4 + LOOPS * (ADDRESS_BITS + PLACE_BITS);

// ---- A copy or a fill ----

typedef struct packed {
  logic     is_fill;
  sum_t     value;  // of a fill, repeated to four bytes
  pattern_t source;
  pattern_t target;
} copy_t;
localparam int COPY_BITS = 1 + SUM_BITS + 2 * PATTERN_BITS;

// ---- Draining sums, a vector at a time ----

typedef enum logic [1:0] {ADD, MAX, MIN} combine_t;
typedef enum logic [1:0] {NUMBER, RUNNING, LOADED} origin_t;

localparam int LOADS = 13;
localparam int OPS = 10;
localparam int ITEMS = LOADS + OPS;
localparam int ENTRY_BITS = 5;  // a load's number, or LOADS + an op's

typedef struct packed {
  origin_t origin;
  sum_t    number;  // or the load's
} source_t;
localparam int SOURCE_BITS = 2 + SUM_BITS;

// total += (x + bias) * factor, or for an offset, total += factor.
typedef struct packed {
  logic    is_first;  // the total starts afresh
  logic    is_offset;
  logic    is_last;   // the running value becomes round(clamp(total, low, high)) + zero
  source_t x;
  source_t bias;
  source_t factor;
  sum_t    low;       // float32
  sum_t    high;      // float32
  sum_t    zero;
} op_t;
localparam int OP_BITS = 3 + 3 * SOURCE_BITS + 3 * SUM_BITS;

// What happens to each vector: a list of items, each a load or an op. Load 0 is the sums that memory already holds.
typedef struct packed {
  combine_t                                combine;
  logic [LOOPS-1:0][LANE_BITS-1:0]         unrolls;
  logic [OUTPUT_LOOPS-1:0][INDEX_BITS-1:0] spans;  // of a tile
  logic [OUTPUT_LOOPS-1:0][INDEX_BITS-1:0] stops;  // where the last tile is cut short
  logic [OUTPUT_LOOPS-1:0][SLOT_BITS-1:0]  slot_strides;
  stream_t                                 target;
  logic [ITEMS-1:0][ENTRY_BITS-1:0]        items;
  logic [ITEMS-1:0]                        each_vector;   // the items that always run
  logic [ITEMS-1:0]                        each_channel;  // those that run when G or K has moved on
  logic [LOADS-1:0]                        tables;        // the loads that look the running value up
  logic [LOADS*STREAM_BITS-1:0]            loads;
  logic [OPS*OP_BITS-1:0]                  ops;
} drain_t;
localparam int DRAIN_BITS = 2 + LOOPS * LANE_BITS + OUTPUT_LOOPS * (2 * INDEX_BITS + SLOT_BITS)
    + (1 + LOADS) * STREAM_BITS + ITEMS * (ENTRY_BITS + 2) + LOADS + OPS * OP_BITS;

// A tile of sums that is ready to leave.
typedef struct packed {
  logic [OUTPUT_LOOPS-1:0][INDEX_BITS-1:0] first;
  slot_t                                   slot;
  logic                                    is_revisit;  // memory holds sums to combine with these
} tile_t;
localparam int TILE_BITS = OUTPUT_LOOPS * INDEX_BITS + SLOT_BITS + 1;

// ---- A run of the array ----

localparam int LEVELS = 20;
localparam int LEVEL_BITS = 5;

// The order of the steps. Level 0 is the innermost. Each moves its loop by `span`, until it has covered `extent`.
typedef struct packed {
  logic [LEVEL_BITS-1:0]                levels;
  logic [ALL_LOOPS-1:0][INDEX_BITS-1:0] first;
  logic [ALL_LOOPS-1:0][INDEX_BITS-1:0] stop;
  logic [LEVELS-1:0][3:0]               loops;
  logic [LEVELS-1:0][INDEX_BITS-1:0]    spans;
  logic [LEVELS-1:0][INDEX_BITS-1:0]    extents;
} nest_t;
localparam int NEST_BITS = LEVEL_BITS + 2 * ALL_LOOPS * INDEX_BITS + LEVELS * (4 + 2 * INDEX_BITS);

// The image's index along an axis is output * stride + tap * dilation - padding.
typedef struct packed {
  index_t stride;
  index_t dilation;
  index_t padding;
  index_t length;
} window_t;

typedef struct packed {
  nest_t                                nest;
  window_t                              y;
  window_t                              x;
  sum_t                                 fill;
  logic                                 has_weights;
  stream_t                              image;
  stream_t                              weights;
  logic [LEVEL_BITS-1:0]                image_levels;   // for which a step's image stays in the multipliers
  logic [LEVEL_BITS-1:0]                weight_levels;
  logic [LEVEL_BITS-1:0]                tile_levels;    // for which a tile of sums stays in the accumulators
  logic [ALL_LOOPS-1:0][INDEX_BITS-1:0] tile_first;     // a tile may have begun in an earlier command
  logic                                 ends_tile;      // or go on in a later one
  logic [LEVELS-1:0][SLOT_BITS-1:0]     slot_strides;
  slot_t                                first_slot;     // within the tile
  slot_t                                tile_slots;
  slot_t                                tiles;          // that the accumulators hold at once
  drain_t                               drain;
} mac_t;
localparam int MAC_BITS = NEST_BITS + 8 * INDEX_BITS + SUM_BITS + 2 + 2 * STREAM_BITS + 3 * LEVEL_BITS
    + ALL_LOOPS * INDEX_BITS + (LEVELS + 3) * SLOT_BITS + DRAIN_BITS;

// ---- A run of the vector unit ----

localparam int INPUTS = 8;
localparam int VECTOR_REGISTERS = 16;
localparam int REGISTER_BITS = 4;
localparam int INSTRUCTIONS = 64;
localparam int STEP_BITS = 6;  // an instruction's number
localparam int SLOW_CYCLES = 4;  // a power of two

typedef enum logic [3:0] {
  OP_LOAD, OP_STORE, OP_MAD, OP_MAX, OP_MIN, OP_PICK, OP_DIV, OP_SQRT, OP_EXP2, OP_ROW_SUM, OP_ROW_MAX
} opcode_t;

typedef struct packed {
  logic is_register;
  sum_t number;  // a float32, or the register's
} value_t;
localparam int VALUE_BITS = 1 + SUM_BITS;

typedef struct packed {
  opcode_t                  opcode;
  logic [REGISTER_BITS-1:0] target;
  logic [2:0]               load;
  logic                     is_float;  // what it loads or stores
  logic                     repeats;   // its pass runs for each vector of a row, and not once
  logic                     ends_pass;
  logic [3*VALUE_BITS-1:0]  sources;   // the first is the highest
} instruction_t;
localparam int INSTRUCTION_BITS = 10 + REGISTER_BITS + 3 * VALUE_BITS;

// The instructions up to the first store run for each row of a box. Rows lie along G.
typedef struct packed {
  logic [LOOPS-1:0][LANE_BITS-1:0]          unrolls;
  logic [OUTPUT_LOOPS-1:0][INDEX_BITS-1:0]  stops;
  stream_t                                  target;
  logic [INPUTS*STREAM_BITS-1:0]            loads;
  logic [INSTRUCTIONS*INSTRUCTION_BITS-1:0] instructions;
} vector_t;
localparam int VECTOR_BITS = LOOPS * LANE_BITS + OUTPUT_LOOPS * INDEX_BITS + (1 + INPUTS) * STREAM_BITS
    + INSTRUCTIONS * INSTRUCTION_BITS;

// ---- Queues ----

localparam int QUEUE_ARRAY = 0, QUEUE_POST = 1, FIRST_CHANNEL = 2;
localparam int QUEUE_VECTOR = FIRST_CHANNEL + CHANNELS;
localparam int QUEUES = QUEUE_VECTOR + VECTOR_UNITS;
localparam int COMMAND_BITS = VECTOR_UNITS * VECTOR_BITS > MAC_BITS ? VECTOR_BITS : MAC_BITS;

typedef struct packed {
  count_t                            rank;    // at a port the lowest goes first
  logic [QUEUES-1:0][COUNT_BITS-1:0] after;   // how many commands each queue must have ended
} header_t;
localparam int HEADER_BITS = (1 + QUEUES) * COUNT_BITS;

// An integer of one, two or four bytes.
function automatic sum_t widened(input sum_t bits, input logic [2:0] size, input logic is_signed);
  case (size)
    1:       widened = {{24{is_signed && bits[7]}}, bits[7:0]};
    2:       widened = {{16{is_signed && bits[15]}}, bits[15:0]};
    default: widened = bits;
  endcase
endfunction

function automatic sum_t combined(input logic [1:0] by, input sum_t a, input sum_t b);
  case (by)
    MAX:     combined = $signed(a) > $signed(b) ? a : b;
    MIN:     combined = $signed(a) < $signed(b) ? a : b;
    default: combined = a + b;
  endcase
endfunction
