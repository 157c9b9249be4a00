-- Bounded stores. Each has a ledger (what it holds, by expiry) and running totals, overall and
-- by owner. The caller defines `config` above this text.

local ops = {}
local call = redis.call
local prefix = config.prefix .. ':'
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- One call clears at most this many entries, so that none holds Redis up.
local SWEEP = 500
-- The ledger lines of `repeats`, by when they were delivered.
local repeats_order = prefix .. 'order:repeats'

-- A large value lies in numbered keys, and is referred to as "NAME COUNT".
local function each_chunk(blob, command, ...)
  if not blob or blob == '' then return end
  local name, count = string.match(blob, '(%S+) (%d+)')
  for index = 1, tonumber(count) do
    call(command, prefix .. 'blob:' .. name .. ':' .. index, ...)
  end
end

-- A very slow upload can lose its first chunk. No record may ever refer to what is left of it.
local function require_whole(blob)
  if blob ~= '' and call('EXISTS', prefix .. 'blob:' .. string.match(blob, '%S+') .. ':1') == 0 then
    error('an upload expired before it was complete')
  end
end

local function count(store, owner, entries, bytes)
  local totals = prefix .. 'usage:' .. store
  for _, scope in ipairs(owner == '' and {''} or {'', owner .. ':'}) do
    if call('HINCRBY', totals, scope .. 'entries', entries) > 0 then
      call('HINCRBY', totals, scope .. 'bytes', bytes)
    else
      call('HDEL', totals, scope .. 'entries', scope .. 'bytes')
    end
  end
end

local function usage(store, scope)
  local found = call('HMGET', prefix .. 'usage:' .. store, scope .. 'entries', scope .. 'bytes')
  return tonumber(found[1]) or 0, tonumber(found[2]) or 0
end

-- The line holds all that is needed to undo it, because the record may expire first.
local function parse_line(line)
  local record, owner, bytes = string.match(line, '^(%S+) (.*) (%d+)$')
  return record, owner, tonumber(bytes)
end

local function charge(store, record, owner, bytes, expires)
  local ledger, line = prefix .. 'ledger:' .. store, record .. ' ' .. owner .. ' ' .. bytes
  call('ZADD', ledger, expires, line)
  count(store, owner, 1, tonumber(bytes))
  call('HSET', prefix .. record, 'store', store, 'line', line)
  local needed = expires + config.result_ttl
  if now + call('PTTL', ledger) < needed then
    call('PEXPIREAT', ledger, needed)
    call('PEXPIREAT', prefix .. 'usage:' .. store, needed)
  end
  return line
end

local function refund(store, line)
  if line and call('ZREM', prefix .. 'ledger:' .. store, line) == 1 then
    local _, owner, bytes = parse_line(line)
    -- Not -bytes: Redis refuses the "-0" that Lua would write.
    count(store, owner, -1, 0 - bytes)
  end
  if store == 'repeats' then call('ZREM', repeats_order, line) end
end

local function due(store)
  return call('ZRANGEBYSCORE', prefix .. 'ledger:' .. store, '-inf', now, 'LIMIT', 0, SWEEP)
end

-- The same rule as `Bound.shortage`. Returns nil, 'full' or 'share'.
local function shortage(store, owner, shared, size)
  local bound = config.bounds[store]
  local entries, bytes = usage(store, '')
  if entries + 1 > bound.entries or bytes + size > bound.bytes then return 'full' end
  if shared ~= '1' then return nil end
  local own_entries, own_bytes = usage(store, owner .. ':')
  if own_entries > 0 and (own_entries + 1 > bound.entries - entries - 1
      or own_bytes + size > bound.bytes - bytes - size) then
    return 'share'
  end
end

-- Delete a record and all that hangs from it.
local function erase(record)
  local found = call('HMGET', prefix .. record, 'store', 'line', 'blob', 'idempotency')
  refund(found[1], found[2])
  each_chunk(found[3], 'UNLINK')
  if found[4] then call('DEL', found[4]) end
  call('UNLINK', prefix .. record)
end

-- What was already delivered is kept only for repeats, and the oldest makes way for the newest.
local function keep_for_repeats(record, owner, size, expires)
  local bound = config.bounds.repeats
  while true do
    local entries, bytes = usage('repeats', '')
    if entries < bound.entries and bytes + size <= bound.bytes then break end
    local oldest = call('ZRANGE', repeats_order, 0, 0)[1]
    if not oldest then break end
    refund('repeats', oldest)
    erase((parse_line(oldest)))
  end
  local line = charge('repeats', record, owner, size, expires)
  call('ZADD', repeats_order, clock[1] * 1000000 + clock[2], line)
  call('PEXPIRE', repeats_order, call('PTTL', prefix .. 'ledger:repeats'))
end

local function expire_at(record, blob, expires)
  call('PEXPIREAT', prefix .. record, expires)
  each_chunk(blob, 'PEXPIREAT', expires)
end
