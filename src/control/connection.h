// A stream of messages between two control threads. It lives on the event loop.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "control/event_loop.h"
#include "control/message.h"
#include "control/rendezvous_id.h"

namespace hccl {

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Ptr = std::shared_ptr<Connection>;
  using MessageHandler = std::function<void(const Ptr&, Message&)>;
  // This is called at most once, and never while the owner is in a method of the connection.
  using EndHandler = std::function<void(const Ptr&, const Status& why)>;

  // What the end of a connection says about the other process.
  enum class EndReason : uint8_t {
    kClosed,       // It may have died, or only hung up.
    kRefused,      // It no longer listens.
    kUnreachable,  // Its host does not answer.
    kUnknown,      // The failure is in this process.
  };

  // A dying process closes a connection once, and an unrelated process that has taken its port
  // closes every one. So this many closes in a row count as a death.
  static constexpr int kClosesMeaningDeath = 3;

  // Connects, and proves the token. Messages may be sent at once.
  static Ptr Dial(EventLoop& loop, const Address& address, const Token& token);
  static Ptr Dial(EventLoop& loop, const Contact& contact) {
    return Dial(loop, contact.network, contact.token);
  }
  // Delivers nothing, and trusts no length, until the other end has proved the token.
  static Ptr Answer(EventLoop& loop, Fd socket, const Token& token);

  explicit Connection(EventLoop& loop) : loop_(loop) {}

  void SetHandlers(MessageHandler on_message, EndHandler on_end);
  // `fd` goes only over a Unix socket, with the first message, and must stay open until it has.
  void Send(MessageType type, absl::string_view body = {}, int fd = -1);
  // Gives up the socket. Nothing has been read beyond the last message.
  Fd Detach();

  // Ends the connection if the other host is silent for about this long. Its kernel answers, so a
  // slow process does not matter.
  void KeepAlive(std::chrono::milliseconds longest_silence);

  bool connected() const { return connected_; }
  bool flushed() const { return outgoing_.empty(); }
  // Whether the other host has all that was sent, even if its process has not read it.
  bool acknowledged() const;
  EndReason end_reason() const { return end_reason_; }
  // Whether the other end closed it with no reset, so that all that it had sent has been read.
  bool closed_in_order() const { return closed_in_order_; }

 private:
  struct Header {
    MessageType type;
    uint32_t length;
  };
  enum class Stage : uint8_t { kToken, kHeader, kBody };

  Status Broken(int error_number);
  Status Connect(const Address& address);
  Status Watch(Fd socket);
  void OnReady();
  void Write();
  Status Read();
  Status Digest();
  void EndLater(const Status& why);
  void End(const Status& why);

  EventLoop& loop_;
  Fd socket_;
  std::shared_ptr<EventLoop::Watch> watch_;  // After the socket, so that it ends first.
  MessageHandler on_message_;
  EndHandler on_end_;
  bool connected_ = false;
  EndReason end_reason_ = EndReason::kUnknown;
  bool closed_in_order_ = false;

  std::string outgoing_;
  size_t written_ = 0;
  int outgoing_fd_ = -1;
  int write_error_ = 0;

  Token token_{};
  Stage stage_ = Stage::kHeader;
  std::string incoming_ = std::string(sizeof(Header), '\0');  // As long as the stage needs.
  size_t received_ = 0;
  MessageType incoming_type_{};
  size_t body_length_ = 0;
  Fd incoming_fd_;
};

}  // namespace hccl
