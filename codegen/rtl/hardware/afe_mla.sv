// The accelerator: an array, a post-processing channel, DMA channels and perhaps a vector unit, each behind a queue of
// commands, and the scratchpads that they share. afe_config.sv has the target's figures, and afe_defs.sv the commands.
module afe_mla (
    input  logic                               clock,
    input  logic                               reset,  // synchronous
    // A command enters the queue whose bit is set in both `command_valid` and `command_ready`.
    input  logic [QUEUES-1:0]                  command_valid,
    output logic [QUEUES-1:0]                  command_ready,
    input  header_t                            command_header,
    input  logic [COMMAND_BITS-1:0]            command_body,  // a mac_t, drain_t, copy_t or vector_t, in the low bits
    output logic                               idle,
    // A bus for each of the DRAM's ports. A beat leaves when `valid` and `ready` are set. A read's data comes back
    // in any later cycle, with its tag, and is always taken.
    output logic [DRAM_PORTS-1:0]              dram_valid,
    input  logic [DRAM_PORTS-1:0]              dram_ready,
    output logic [DRAM_PORTS-1:0]              dram_write,
    output logic [DRAM_PORTS-1:0]              dram_opens_burst,
    output logic [DRAM_PORTS*ADDRESS_BITS-1:0] dram_address,
    output logic [DRAM_PORTS*LENGTH_BITS-1:0]  dram_length,
    output logic [DRAM_PORTS*TAG_BITS-1:0]     dram_tag,
    output logic [DRAM_PORTS*DRAM_BYTES-1:0]   dram_write_mask,
    output logic [DRAM_PORTS*8*DRAM_BYTES-1:0] dram_write_data,
    input  logic [DRAM_PORTS-1:0]              dram_read_valid,
    input  logic [DRAM_PORTS*TAG_BITS-1:0]     dram_read_tag,
    input  logic [DRAM_PORTS*8*DRAM_BYTES-1:0] dram_read_data
);
  // The memories' clients. The array's come last, and yield to all others.
  localparam int POST_CLIENT = CHANNELS, VECTOR_CLIENT = CHANNELS + 1, ARRAY_CLIENT = VECTOR_CLIENT + VECTOR_UNITS;
  localparam int WRITERS = ARRAY_CLIENT + 1, READERS = ARRAY_CLIENT + 3;

  logic [READERS*READ_BITS-1:0] reads;
  logic [WRITERS*WRITE_BITS-1:0] writes;
  logic [READERS*COUNT_BITS-1:0] ranks;
  logic [READERS-1:0] reads_granted;
  logic [WRITERS-1:0] writes_granted;
  replies_t replies;

  logic [QUEUES-1:0] pushes, is_idle, starts, is_busy;
  logic [QUEUES*COUNT_BITS-1:0] all_ended;

  assign pushes = command_valid & command_ready;
  assign idle = &is_idle;

  // ---- The array ----

  mac_t mac;
  count_t unused_rank;

  assign ranks[ARRAY_CLIENT*COUNT_BITS+:3*COUNT_BITS] = '1;

  afe_mla_queue #(.BODY_BITS(MAC_BITS)) array_queue (
      .clock, .reset, .push(pushes[QUEUE_ARRAY]), .header(command_header), .body(command_body[MAC_BITS-1:0]),
      .has_room(command_ready[QUEUE_ARRAY]), .is_idle(is_idle[QUEUE_ARRAY]),
      .all_ended, .ended(all_ended[QUEUE_ARRAY*COUNT_BITS+:COUNT_BITS]),
      .start(starts[QUEUE_ARRAY]), .command(mac), .rank(unused_rank), .busy(is_busy[QUEUE_ARRAY])
  );
  afe_mla_array #(.CLIENT(ARRAY_CLIENT)) array (
      .clock, .reset, .start(starts[QUEUE_ARRAY]), .command(mac), .busy(is_busy[QUEUE_ARRAY]),
      .drain_read(reads[ARRAY_CLIENT*READ_BITS+:READ_BITS]),
      .weight_read(reads[(ARRAY_CLIENT+1)*READ_BITS+:READ_BITS]),
      .image_read(reads[(ARRAY_CLIENT+2)*READ_BITS+:READ_BITS]),
      .reads_granted(reads_granted[ARRAY_CLIENT+:3]), .replies,
      .write(writes[ARRAY_CLIENT*WRITE_BITS+:WRITE_BITS]), .write_granted(writes_granted[ARRAY_CLIENT])
  );

  // ---- Transfers that post-process: a drain with no accumulators, whose one tile has its sums in memory ----

  drain_t post;
  logic [COLUMNS*OUTPUT_LOOPS*LANE_BITS-1:0] post_indices;
  logic unused_room, unused_reads, unused_frees;
  slot_t unused_slot;

  afe_mla_queue #(.BODY_BITS(DRAIN_BITS)) post_queue (
      .clock, .reset, .push(pushes[QUEUE_POST]), .header(command_header), .body(command_body[DRAIN_BITS-1:0]),
      .has_room(command_ready[QUEUE_POST]), .is_idle(is_idle[QUEUE_POST]),
      .all_ended, .ended(all_ended[QUEUE_POST*COUNT_BITS+:COUNT_BITS]),
      .start(starts[QUEUE_POST]), .command(post), .rank(ranks[POST_CLIENT*COUNT_BITS+:COUNT_BITS]),
      .busy(is_busy[QUEUE_POST])
  );
  afe_mla_lanes #(.LANES(COLUMNS), .COUNT(OUTPUT_LOOPS)) post_lanes (
      .clock, .start(starts[QUEUE_POST]), .unrolls((OUTPUT_LOOPS * LANE_BITS)'(post.unrolls)), .indices(post_indices)
  );
  afe_mla_drain #(.CLIENT(POST_CLIENT), .READS(DMA_READS)) post_channel (
      .clock, .reset, .command(post), .column_indices(post_indices),
      .push(starts[QUEUE_POST]), .pushed(TILE_BITS'(1)), .has_room(unused_room), .busy(is_busy[QUEUE_POST]),
      .reads_sums(unused_reads), .slot(unused_slot), .sums((COLUMNS * SUM_BITS)'(0)), .frees_tile(unused_frees),
      .read(reads[POST_CLIENT*READ_BITS+:READ_BITS]), .read_granted(reads_granted[POST_CLIENT]), .replies,
      .write(writes[POST_CLIENT*WRITE_BITS+:WRITE_BITS]), .write_granted(writes_granted[POST_CLIENT])
  );

  // ---- The vector unit, which at a port yields to all but the array ----

  if (VECTOR_UNITS > 0) begin : vector_unit
    logic [VECTOR_BITS-1:0] routine;
    count_t unused_vector_rank;

    assign ranks[VECTOR_CLIENT*COUNT_BITS+:COUNT_BITS] = '1;

    afe_mla_queue #(.BODY_BITS(VECTOR_BITS)) vector_queue (
        .clock, .reset, .push(pushes[QUEUE_VECTOR]), .header(command_header), .body(command_body[VECTOR_BITS-1:0]),
        .has_room(command_ready[QUEUE_VECTOR]), .is_idle(is_idle[QUEUE_VECTOR]),
        .all_ended, .ended(all_ended[QUEUE_VECTOR*COUNT_BITS+:COUNT_BITS]),
        .start(starts[QUEUE_VECTOR]), .command(routine), .rank(unused_vector_rank), .busy(is_busy[QUEUE_VECTOR])
    );
    afe_mla_vector #(.CLIENT(VECTOR_CLIENT)) unit (
        .clock, .reset, .start(starts[QUEUE_VECTOR]), .command(routine), .busy(is_busy[QUEUE_VECTOR]),
        .read(reads[VECTOR_CLIENT*READ_BITS+:READ_BITS]), .read_granted(reads_granted[VECTOR_CLIENT]), .replies,
        .write(writes[VECTOR_CLIENT*WRITE_BITS+:WRITE_BITS]), .write_granted(writes_granted[VECTOR_CLIENT])
    );
  end

  // ---- Copies and fills ----

  for (genvar number = 0; number < CHANNELS; number++) begin : channels
    localparam int QUEUE = FIRST_CHANNEL + number;
    logic [COPY_BITS-1:0] copy;

    afe_mla_queue #(.BODY_BITS(COPY_BITS)) channel_queue (
        .clock, .reset, .push(pushes[QUEUE]), .header(command_header), .body(command_body[COPY_BITS-1:0]),
        .has_room(command_ready[QUEUE]), .is_idle(is_idle[QUEUE]),
        .all_ended, .ended(all_ended[QUEUE*COUNT_BITS+:COUNT_BITS]),
        .start(starts[QUEUE]), .command(copy), .rank(ranks[number*COUNT_BITS+:COUNT_BITS]), .busy(is_busy[QUEUE])
    );
    afe_mla_channel #(.CLIENT(number)) channel (
        .clock, .reset, .start(starts[QUEUE]), .command(copy), .busy(is_busy[QUEUE]),
        .read(reads[number*READ_BITS+:READ_BITS]), .read_granted(reads_granted[number]), .replies,
        .write(writes[number*WRITE_BITS+:WRITE_BITS]), .write_granted(writes_granted[number])
    );
  end

  // ---- The memories. The scratchpads' ports come first, and then the DRAM's. ----

  logic [PORTS-1:0] ready, valid, is_write, opens_burst, reply_valid;
  logic [PORTS*ADDRESS_BITS-1:0] addresses;
  logic [PORTS*LENGTH_BITS-1:0] lengths;
  logic [PORTS*TAG_BITS-1:0] tags, reply_tags;
  logic [PORTS*WRITE_BYTES-1:0] masks;
  logic [PORTS*8*WRITE_BYTES-1:0] data;
  logic [PORTS*CLIENT_BITS-1:0] reply_clients;
  logic [PORTS*TICKET_BITS-1:0] reply_tickets;
  logic [PORTS*8*READ_BYTES-1:0] reply_data;
  logic [PORTS*READERS-1:0] port_reads;
  logic [PORTS*WRITERS-1:0] port_writes;

  assign ready = {dram_ready, {SRAM_PORTS{1'b1}}};
  assign replies = {reply_valid, reply_clients, reply_tickets, reply_data};

  for (genvar port = 0; port < PORTS; port++) begin : ports
    afe_mla_port #(.PORT(port), .READERS(READERS), .WRITERS(WRITERS)) arbiter (
        .reads, .writes, .ranks, .ready(ready[port]),
        .reads_granted(port_reads[port*READERS+:READERS]), .writes_granted(port_writes[port*WRITERS+:WRITERS]),
        .valid(valid[port]), .is_write(is_write[port]),
        .beat({addresses[port*ADDRESS_BITS+:ADDRESS_BITS], lengths[port*LENGTH_BITS+:LENGTH_BITS], opens_burst[port]}),
        .tag(tags[port*TAG_BITS+:TAG_BITS]),
        .mask(masks[port*WRITE_BYTES+:WRITE_BYTES]), .data(data[port*8*WRITE_BYTES+:8*WRITE_BYTES])
    );
    assign {reply_clients[port*CLIENT_BITS+:CLIENT_BITS], reply_tickets[port*TICKET_BITS+:TICKET_BITS]} =
        reply_tags[port*TAG_BITS+:TAG_BITS];
  end

  always_comb begin
    {reads_granted, writes_granted} = '0;
    for (int port = 0; port < PORTS; port++) begin
      reads_granted |= port_reads[port*READERS+:READERS];
      writes_granted |= port_writes[port*WRITERS+:WRITERS];
    end
  end

  for (genvar number = 0; number < SRAMS; number++) begin : srams
    localparam int FIRST = SRAM_FIRST_PORT[32*number+:32], COUNT = SRAM_PORT_COUNT[32*number+:32];

    afe_mla_sram #(
        .BYTES(SRAM_BYTES[32*number+:32]), .BANKS(SRAM_BANKS[32*number+:32]), .FIRST_PORT(FIRST), .COUNT(COUNT),
        .LATENCY(SRAM_LATENCY[32*number+:32])
    ) sram (
        .clock, .reset, .valid(valid[FIRST+:COUNT]), .is_write(is_write[FIRST+:COUNT]),
        .addresses(addresses[FIRST*ADDRESS_BITS+:COUNT*ADDRESS_BITS]), .tags(tags[FIRST*TAG_BITS+:COUNT*TAG_BITS]),
        .masks(masks[FIRST*WRITE_BYTES+:COUNT*WRITE_BYTES]), .data(data[FIRST*8*WRITE_BYTES+:COUNT*8*WRITE_BYTES]),
        .reply_valid(reply_valid[FIRST+:COUNT]), .reply_tags(reply_tags[FIRST*TAG_BITS+:COUNT*TAG_BITS]),
        .reply_data(reply_data[FIRST*8*READ_BYTES+:COUNT*8*READ_BYTES])
    );
  end

  logic unused_by_srams;
  assign unused_by_srams = |{opens_burst[SRAM_PORTS-1:0], lengths[SRAM_PORTS*LENGTH_BITS-1:0]};

  assign dram_valid = valid[SRAM_PORTS+:DRAM_PORTS];
  assign dram_write = is_write[SRAM_PORTS+:DRAM_PORTS];
  assign dram_opens_burst = opens_burst[SRAM_PORTS+:DRAM_PORTS];
  assign dram_address = addresses[SRAM_PORTS*ADDRESS_BITS+:DRAM_PORTS*ADDRESS_BITS];
  assign dram_length = lengths[SRAM_PORTS*LENGTH_BITS+:DRAM_PORTS*LENGTH_BITS];
  assign dram_tag = tags[SRAM_PORTS*TAG_BITS+:DRAM_PORTS*TAG_BITS];
  assign reply_valid[SRAM_PORTS+:DRAM_PORTS] = dram_read_valid;
  assign reply_tags[SRAM_PORTS*TAG_BITS+:DRAM_PORTS*TAG_BITS] = dram_read_tag;

  for (genvar bus = 0; bus < DRAM_PORTS; bus++) begin : buses
    localparam int PORT = SRAM_PORTS + bus;
    assign dram_write_mask[bus*DRAM_BYTES+:DRAM_BYTES] = DRAM_BYTES'(masks[PORT*WRITE_BYTES+:WRITE_BYTES]);
    assign dram_write_data[bus*8*DRAM_BYTES+:8*DRAM_BYTES] = (8 * DRAM_BYTES)'(data[PORT*8*WRITE_BYTES+:8*WRITE_BYTES]);
    assign reply_data[PORT*8*READ_BYTES+:8*READ_BYTES] =
        (8 * READ_BYTES)'(dram_read_data[bus*8*DRAM_BYTES+:8*DRAM_BYTES]);
  end
endmodule
