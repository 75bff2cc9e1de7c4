// One step: ROWS x COLUMNS multipliers, and for each column the sum, maximum or minimum of its rows.
module afe_mla_multipliers (
    input  logic                                      clock,
    input  logic                                      fires,
    input  logic [ALL_LOOPS*INDEX_BITS-1:0]           at,
    input  logic [ALL_LOOPS*INDEX_BITS-1:0]           stop,
    input  logic [COLUMNS*OUTPUT_LOOPS*LANE_BITS-1:0] column_indices,
    input  logic [ROWS*REDUCED_LOOPS*LANE_BITS-1:0]   row_indices,
    input  lane_t                                     taps_down,  // how far FY is unrolled
    input  logic [1:0]                                combine,
    input  window_t                                   y_window,
    input  window_t                                   x_window,
    input  sum_t                                      fill,
    input  logic [COLUMNS*ROWS*8*IMAGE_LATCH_BYTES-1:0] image,
    input  logic [2:0]                                image_size,
    input  logic                                      image_is_signed,
    input  logic                                      has_weights,
    input  logic [COLUMNS*ROWS*8*WEIGHT_BYTES-1:0]    weights,
    input  logic [2:0]                                weight_size,
    input  logic                                      weights_are_signed,
    output logic [1:0]                                image_part_shift,  // from the loop over parts to the image's
    output logic [COLUMNS*SUM_BITS-1:0]               results  // a cycle later
);
  localparam int IMAGE_BITS = 8 * IMAGE_BYTES, WEIGHT_BITS = 8 * WEIGHT_BYTES, LATCH_BITS = 8 * IMAGE_LATCH_BYTES;

  // Each factor has one more bit than its latch, so that one signed multiplier serves both kinds of byte.
  // Of an operand in several parts, only the highest has a sign. A maximum or a minimum compares whole latches, and so
  // is the same in every pass.
  logic [1:0] part, image_part;
  logic weight_part, weights_are_wide, image_has_sign, weights_have_sign;
  logic [4:0] shift;
  logic [LATCH_BITS-1:0] padding;
  logic [IMAGE_BITS-1:0] image_bits, image_sign;  // masks
  logic [WEIGHT_BITS-1:0] weight_bits, weight_sign;

  assign part = 2'(at[LOOP_PART*INDEX_BITS+:INDEX_BITS]);
  assign weights_are_wide = has_weights && weight_size > 3'(WEIGHT_BYTES);
  assign image_part_shift = combine == ADD ? 2'(weights_are_wide) : 2'd2;
  assign image_part = part >> image_part_shift;
  assign weight_part = weights_are_wide && part[0];
  assign image_has_sign = image_is_signed && (32'(image_part) + 1) * IMAGE_BYTES >= 32'(image_size);
  assign weights_have_sign = weights_are_signed && weight_part == weights_are_wide;
  assign image_bits = image_size == 1 ? IMAGE_BITS'(8'hff) : '1;
  assign weight_bits = weight_size == 1 ? WEIGHT_BITS'(8'hff) : '1;
  assign image_sign = image_has_sign ? image_bits ^ image_bits >> 1 : '0;
  assign weight_sign = weights_have_sign ? weight_bits ^ weight_bits >> 1 : '0;
  assign shift = 5'(image_part * IMAGE_BITS + weight_part * WEIGHT_BITS);
  assign padding = LATCH_BITS'(fill >> image_part * IMAGE_BITS);

  // Whether each row lies within the command, and how far its tap is from the step's first.
  logic row_is_used[ROWS];
  index_t row_y[ROWS], row_x[ROWS];

  always_comb
    for (int row = 0; row < ROWS; row++) begin : rows
      lane_t index;
      row_is_used[row] = row_indices[row*REDUCED_LOOPS*LANE_BITS+:LANE_BITS] < taps_down;
      for (int loop = OUTPUT_LOOPS; loop < LOOPS; loop++) begin
        index = row_indices[(row*REDUCED_LOOPS+loop-OUTPUT_LOOPS)*LANE_BITS+:LANE_BITS];
        if (at[loop*INDEX_BITS+:INDEX_BITS] + INDEX_BITS'(index) >= stop[loop*INDEX_BITS+:INDEX_BITS])
          row_is_used[row] = 0;
      end
      row_y[row] = row_indices[(row*REDUCED_LOOPS+LOOP_FY-OUTPUT_LOOPS)*LANE_BITS+:LANE_BITS] * y_window.dilation;
      row_x[row] = row_indices[(row*REDUCED_LOOPS+LOOP_FX-OUTPUT_LOOPS)*LANE_BITS+:LANE_BITS] * x_window.dilation;
    end

  always_ff @(posedge clock)
    if (fires) begin : step
      logic [COLUMNS*ROWS*LATCH_BITS-1:0] all_pixels;
      logic [COLUMNS*ROWS*WEIGHT_BITS-1:0] all_factors;
      logic [ROWS*LATCH_BITS-1:0] pixels;
      logic [ROWS*WEIGHT_BITS-1:0] factors;
      index_t first_y, first_x, y, x;
      logic [LATCH_BITS-1:0] pixel;
      sum_t whole;
      logic [WEIGHT_BITS-1:0] weight;
      logic signed [IMAGE_BITS:0] left;
      logic signed [WEIGHT_BITS:0] right;
      logic signed [SUM_BITS-1:0] total;
      all_pixels = image;
      all_factors = weights;
      first_y = at[LOOP_OY*INDEX_BITS+:INDEX_BITS] * y_window.stride - y_window.padding
          + at[LOOP_FY*INDEX_BITS+:INDEX_BITS] * y_window.dilation;
      first_x = at[LOOP_OX*INDEX_BITS+:INDEX_BITS] * x_window.stride - x_window.padding
          + at[LOOP_FX*INDEX_BITS+:INDEX_BITS] * x_window.dilation;
      for (int column = 0; column < COLUMNS; column++) begin
        pixels = all_pixels[column*ROWS*LATCH_BITS+:ROWS*LATCH_BITS];
        factors = all_factors[column*ROWS*WEIGHT_BITS+:ROWS*WEIGHT_BITS];
        y = first_y + column_indices[(column*OUTPUT_LOOPS+LOOP_OY)*LANE_BITS+:LANE_BITS] * y_window.stride;
        x = first_x + column_indices[(column*OUTPUT_LOOPS+LOOP_OX)*LANE_BITS+:LANE_BITS] * x_window.stride;
        total = 0;
        for (int row = 0; row < ROWS; row++)
          if (row_is_used[row]) begin
            pixel = pixels[row*LATCH_BITS+:LATCH_BITS];
            if (y + row_y[row] >= y_window.length || x + row_x[row] >= x_window.length) pixel = padding;
            weight = factors[row*WEIGHT_BITS+:WEIGHT_BITS];
            left = {1'b0, IMAGE_BITS'(pixel) & image_bits ^ image_sign} - {1'b0, image_sign};
            right = {1'b0, weight & weight_bits ^ weight_sign} - {1'b0, weight_sign};
            if (has_weights) begin
              total += SUM_BITS'(left) * SUM_BITS'(right);
            end else if (combine == ADD) begin
              total += SUM_BITS'(left);
            end else begin
              whole = widened(SUM_BITS'(pixel), image_size, image_is_signed);
              total = row == 0 ? whole : combined(combine, total, whole);
            end
          end
        results[column*SUM_BITS+:SUM_BITS] <= total << shift;
      end
    end
endmodule
