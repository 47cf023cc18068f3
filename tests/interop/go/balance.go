package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "interop/gen/amends/v1"
)

// printBalance asks the running participant, which holds the only lock on its database.
func printBalance(ctx context.Context, address, name string) error {
	payload, err := jsonPayload(payment{Account: name})
	if err != nil {
		return err
	}
	connection, err := dial(address)
	if err != nil {
		return err
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	response, err := pb.NewParticipantServiceClient(connection).Execute(ctx, &pb.ExecuteRequest{Command: &pb.Command{
		Key:         strings.ToLower(rand.Text()) + ".0",
		Participant: participantName,
		Action:      "balance",
		Kind:        pb.StepKind_STEP_KIND_COMPENSABLE,
		Mode:        pb.Mode_MODE_SAGA,
		Payload:     payload,
		ExpireTime:  timestamppb.New(time.Now().Add(wait)),
	}})
	if err != nil {
		return err
	}
	var a account
	if json.Unmarshal([]byte(response.GetDone().GetOutput().GetJson()), &a) != nil {
		return fmt.Errorf("no balance in the answer: %v", response)
	}
	fmt.Println(a.Available, a.Held)
	return nil
}
